"""The calls that cannot go to onnxruntime as they are, and the causes of those that fail."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import attrs

from onnxbind import values
from onnxbind._util import as_text, warn
from onnxbind.errors import (
    Cancelled,
    FormatError,
    OnnxBindError,
    Problem,
    SignatureWarning,
    UnsupportedError,
    ValidationError,
)
from onnxbind.sessions._backends._onnxruntime_errors import translated
from onnxbind.sessions._backends.onnxruntime import _routes as routes
from onnxbind.sessions._backends.onnxruntime._drop_in._errors import (
    as_both,
    is_not_the_runtimes,
    refusal_classes,
)
from onnxbind.sessions._backends.onnxruntime._drop_in._origin import SessionOrigin
from onnxbind.sessions._backends.onnxruntime._drop_in._plain import (
    NO_DTYPE,
    is_plain,
    plain_dtypes,
    properties_of,
)
from onnxbind.sessions._backends.onnxruntime._drop_in._reading import canonical
from onnxbind.sessions._backends.onnxruntime._router import Router
from onnxbind.sessions._backends.onnxruntime._session import inner_session
from onnxbind.sessions._engine import Route
from onnxbind.sessions._names import unknown_names
from onnxbind.typeinfo import (
    Constraints,
    OptionalInfo,
    Signature,
    TensorInfo,
    TypeInfo,
    stated_in,
    without_optional,
)
from onnxbind.values import (
    ConstraintChecker,
    FeedChecker,
    describe,
    is_ort_value,
    parse_runtime_type,
)

_CACHED_ROUTES = 16


class ConvertingCalls:
    """`session` is of onnxruntime's own class. Its types are those that onnxruntime enforces."""

    def __init__(self, session: Any, origin: SessionOrigin) -> None:
        self._signature = signature = Signature(
            _types(session.get_inputs()),
            _types(session.get_outputs()),
            _types(session.get_overridable_initializers()),
            constraints=_stated(session),
        )
        self._all_outputs = [value.name for value in session.get_outputs()]
        self._input_types = signature.inputs | signature.overridable
        self._feeders = {name: routes.feeder(info) for name, info in self._input_types.items()}
        self._constraints = ConstraintChecker(signature)
        self._exotic_outputs = {name for name, info in signature.outputs.items() if _is_exotic(info)}
        self._may_alias = not self._input_types.keys().isdisjoint(signature.outputs)
        self._plain_dtypes = plain_dtypes(session)
        self._router = Router(session, inner_session(session), signature, origin.in_force)
        self._routes: dict[object, Route] = {}

    def run(self, own_run: Callable[..., Any], output_names: Any, input_feed: Any, options: Any) -> Any:
        """Make the call through `own_run`, which is onnxruntime's, wherever that can carry it."""
        if isinstance(output_names, Iterator):
            output_names = list(output_names)
        feeds = self._converted(input_feed)
        if self._constraints:
            problems = self._constraints.problems({name: _visible(value) for name, value in feeds.items()})
            if problems:
                raise ValidationError(problems)
        if self._exotic_outputs and not self._exotic_outputs.isdisjoint(self._wanted(output_names)):
            return self._routed(output_names, feeds, options)
        try:
            carried = {name: self._carried(name, value) for name, value in feeds.items()}
        except UnsupportedError:
            return self._routed(output_names, feeds, options)
        results = own_run(output_names, carried, options)
        # onnxruntime 1.22 passes an input through uncopied, and a converted one ends with this call.
        return routes.detached(results, feeds.values()) if self._may_alias else results

    def after_failure(self, error: Exception, output_names: Any, input_feed: Any, options: Any) -> Any:
        """Raise `error` as ours, with its true cause. Only strings that are not UTF-8 get another way."""
        if is_not_the_runtimes(error):
            raise error
        if isinstance(error, UnicodeDecodeError):
            try:
                return self._routed(output_names, self._converted(input_feed), options)
            except OnnxBindError as failure:
                raise as_both(failure, type(error)) from error
        cause = error.__cause__ if isinstance(error, OnnxBindError) else error
        kinds = [] if cause is None else [type(cause)]
        if cause is None or not self._is_plain(input_feed):  # onnxruntime has not seen these very values.
            kinds += refusal_classes()
        ours = translated(error)
        if not isinstance(ours, ValidationError):
            ours = self._explained(ours, output_names, input_feed, options)
        raise as_both(ours, *kinds) from cause

    def _is_plain(self, input_feed: Any) -> bool:
        feeds = input_feed.items() if isinstance(input_feed, Mapping) else ()
        return all(is_plain(value, self._plain_dtypes.get(name, NO_DTYPE)) for name, value in feeds)

    def _converted(self, input_feed: Any) -> dict[str, Any]:
        feeds = {}
        problems = []
        for name, value in input_feed.items():
            try:
                feeds[name] = (
                    value if _is_the_runtimes(value) else canonical(value, self._input_types.get(name))
                )
            except ValidationError as error:
                problems += error.under(name).problems
        if problems:
            raise ValidationError(problems)
        return feeds

    def _carried(self, name: str, value: Any) -> Any:
        feed = self._feeders.get(name)
        return value if feed is None or _is_the_runtimes(value) else feed(value)

    def _wanted(self, output_names: Any) -> list[str]:
        return [as_text(name) for name in output_names] if output_names else self._all_outputs

    def _routed(self, output_names: Any, feeds: dict[str, Any], options: Any) -> list[Any]:
        outputs = self._wanted(output_names)
        feeds = {name: value for name, value in feeds.items() if value is not None}
        problems = unknown_names(feeds, self._input_types, "inputs")
        problems += unknown_names(outputs, self._signature.outputs, "outputs")
        if problems:
            raise ValidationError(problems)
        feeds = {name: _visible(value, self._input_types[name]) for name, value in feeds.items()}
        if options is not None:
            return self._router.with_options(options).route(list(feeds), outputs)(feeds, None)
        key = tuple(feeds), tuple(outputs)
        route = self._routes.get(key) or self._router.route(*key)
        if len(self._routes) < _CACHED_ROUTES:
            self._routes[key] = route
        return route(feeds, None)

    def _explained(
        self, error: OnnxBindError, output_names: Any, input_feed: Any, options: Any
    ) -> OnnxBindError:
        if not isinstance(input_feed, Mapping):
            return ValidationError(
                Problem("input_feed", "a mapping of names to values", describe(input_feed))
            )
        if isinstance(output_names, str) or not isinstance(output_names, Iterable | None):
            return ValidationError(
                Problem("output_names", "a list of names, or None", describe(output_names))
            )
        if getattr(options, "terminate", False):
            return Cancelled("the call was cancelled")
        wanted = [] if output_names is None else list(map(as_text, output_names))
        problems = unknown_names(map(str, wanted), self._signature.outputs, "outputs")
        findings = []
        try:
            findings = self._check(self._converted(input_feed))
        except ValidationError as refusal:
            problems = [*refusal.problems, *problems]
        if problems:
            return ValidationError(problems)
        return type(error)(str(error) + "".join(f"\n  a likely cause: {each}" for each in findings))

    def _check(self, feeds: dict[str, Any]) -> list[Problem]:
        """Raise what is wrong with the feeds, or give the sizes that disagree with their names."""
        unseen = {name for name, value in feeds.items() if value is not None and _is_the_runtimes(value)}
        unseen &= self._input_types.keys()
        inputs = {name: info for name, info in self._signature.inputs.items() if name not in unseen}
        seen = {name: value for name, value in feeds.items() if name not in unseen and value is not None}
        return FeedChecker(attrs.evolve(self._signature, inputs=inputs), dims="warn").check(seen).findings


def _types(declared: Iterable[Any]) -> dict[str, TypeInfo | None]:
    return {value.name: _type(value) for value in declared}


def _type(declared: Any) -> TypeInfo | None:
    try:
        info = parse_runtime_type(declared.type)
    except FormatError:  # It is newer than this onnxbind.
        return None
    present = without_optional(info)
    if not isinstance(present, TensorInfo) or not declared.shape:  # onnxruntime takes any rank for a scalar.
        return info
    shaped = TensorInfo(present.element_type, declared.shape)
    return shaped if info is present else OptionalInfo(shaped)


def _stated(session: Any) -> Constraints:
    try:
        return stated_in(properties_of(session))
    except FormatError as error:
        warn(SignatureWarning(f"the model's constraints are not checked: {error}"))
        return Constraints()


def _is_exotic(info: TypeInfo | None) -> bool:
    return routes.is_exotic_tensor(info) or routes.is_exotic_sequence(info)


def _is_the_runtimes(value: object) -> bool:
    """Whether `value` is absent, or is one of onnxruntime's own objects."""
    return value is None or is_ort_value(value) or type(value).__module__.startswith("onnxruntime.")


def _visible(value: Any, info: TypeInfo | None = None) -> Any:
    return values.from_ort(value, info) if is_ort_value(value) else value
