"""The subclass of onnxruntime's session.

A call that onnxruntime carries faithfully goes straight to it. The rest of onnxbind is imported only for a
call that needs converting or explaining, so a program that makes none starts as quickly as it did.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from onnxbind._util import public
from onnxbind.sessions._backends.onnxruntime._drop_in._origin import SessionOrigin
from onnxbind.sessions._backends.onnxruntime._drop_in._plain import NO_DTYPE, is_plain, plain_dtypes
from onnxbind.values import onnxruntime

if TYPE_CHECKING:
    from onnxbind.sessions._backends.onnxruntime._drop_in._calls import ConvertingCalls
    from onnxbind.typeinfo import Signature

_RuntimeSession: Any = onnxruntime().capi.onnxruntime_inference_collection.InferenceSession
_ndarray = np.ndarray
_CACHES = ("_plain_dtypes", "_converting")


def _with_our_errors(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return method(*arguments, **keywords)
        except Exception as error:
            from onnxbind.sessions._backends.onnxruntime._drop_in._errors import raise_as_both

            raise_as_both(error)

    return call


@public
class InferenceSession(_RuntimeSession):  # type: ignore[misc]
    """onnxruntime's `InferenceSession`, whose `run` has onnxbind's checks, conversions and types.

    It takes the same arguments and has the same methods. Each error is one of onnxbind's, and also of the
    class that onnxruntime raises. It can be pickled. For code that you do not own, assign it to
    `onnxruntime.InferenceSession` before that code is imported.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        arguments = {"providers": providers, "provider_options": provider_options, **kwargs}
        origin = SessionOrigin(path_or_bytes, sess_options, arguments)
        with self._onnxbind_loading(origin):
            super().__init__(path_or_bytes, sess_options, **arguments)

    @contextmanager
    def _onnxbind_loading(self, origin: SessionOrigin) -> Iterator[None]:
        """The session may have had a model before."""
        for name in _CACHES:
            self.__dict__.pop(name, None)
        if "_onnxbind_origin" in self.__dict__:
            origin.runtime_attributes |= self._onnxbind_origin.runtime_attributes
        with origin.loading(super(), self.__dict__):
            yield
        self._onnxbind_origin: SessionOrigin = origin

    @property
    def signature(self) -> "Signature":
        """What the model takes and returns."""
        if "signature" in self.__dict__:
            return self.__dict__["signature"]  # type: ignore[no-any-return]
        return self._onnxbind_origin.stored().signature

    @signature.setter
    def signature(self, own: Any) -> None:
        self.__dict__["signature"] = own  # Code that was written for onnxruntime's class may use this name.

    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        """The outputs as a list, as onnxruntime gives them; all of them if `output_names` is None.

        A value that onnxruntime would refuse or corrupt is converted, or is a `ValidationError`.
        """
        try:
            dtypes = self._plain_dtypes
            for name, value in input_feed.items():
                dtype = dtypes.get(name, NO_DTYPE)
                if not (type(value) is _ndarray and value.dtype is dtype) and not is_plain(value, dtype):
                    break
            else:
                if dtypes:
                    return super().run(output_names, input_feed, run_options)
            return self._converting.run(super().run, output_names, input_feed, run_options)
        except Exception as error:
            return self._converting.after_failure(error, output_names, input_feed, run_options)

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Load the model again, on other providers. As in onnxruntime, a file is read again by its path."""
        with self._onnxbind_loading(self._onnxbind_origin.with_providers(providers, provider_options)):
            super().set_providers(providers, provider_options)

    run_async = _with_our_errors(_RuntimeSession.run_async)
    run_with_iobinding = _with_our_errors(_RuntimeSession.run_with_iobinding)
    run_with_ort_values = _with_our_errors(_RuntimeSession.run_with_ort_values)
    run_with_ortvaluevector = _with_our_errors(_RuntimeSession.run_with_ortvaluevector)

    @cached_property
    def _plain_dtypes(self) -> dict[str, Any]:
        return plain_dtypes(super())  # A subclass may give `get_inputs` another meaning.

    @cached_property
    def _converting(self) -> "ConvertingCalls":
        from onnxbind.sessions._backends.onnxruntime._drop_in._calls import ConvertingCalls

        # A twin of onnxruntime's own class. Through `self` it would be a cycle, which `del` does not free.
        twin = _RuntimeSession.__new__(_RuntimeSession)
        vars(twin).update(self.__dict__)
        return ConvertingCalls(twin, self._onnxbind_origin)

    def __copy__(self) -> Self:
        same = type(self).__new__(type(self))
        same.__dict__.update(self.__dict__)
        return same

    def __getstate__(self) -> tuple[Any, ...]:
        from onnxbind.sessions._backends.onnxruntime._drop_in._shipping import shipped

        origin = self._onnxbind_origin
        made_again = {*origin.runtime_attributes, *_CACHES, "_onnxbind_origin"}
        others = {name: value for name, value in self.__dict__.items() if name not in made_again}
        return shipped(origin), others

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shipment, others = state
        InferenceSession.__init__(self, shipment.model(), shipment.options(), **shipment.arguments)
        self.__dict__.update(others)
