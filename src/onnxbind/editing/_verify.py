"""Running an edited model beside its original."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto

from onnxbind.auditing._audit import describe_failure
from onnxbind.auditing._formulas import observed_type
from onnxbind.errors import ExecutionError, FormatError, Problem, ValidationError
from onnxbind.graphs import dependencies, is_op, node_title
from onnxbind.typeinfo import Dim, Signature, TensorInfo, TypeInfo, fixed_size, without_optional
from onnxbind.values import FeedChecker, compare
from onnxbind.workers._session import Probe, Reply
from onnxbind.workers._sizes import Sizes, Space, axis_name, with_dims
from onnxbind.workers._trials import Trial, Trials

_TIMEOUT = 300.0
_TOLERANCE = 1e-3  # Fixed sizes let a runtime fuse and fold in other ways.


class EditedModel(NamedTuple):
    """Both models keep their external data beside `path`. `names` gives the edited model's old names."""

    path: Path | None
    original: ModelProto
    edited: ModelProto
    names: Mapping[str, str]


def verify_edit(models: EditedModel, feeds: Mapping[str, Any] | None) -> dict[str, TypeInfo | None]:
    """Raise unless both models agree and the freed sizes work. Gives the outputs' types, as observed."""
    old = Signature.from_model(models.original, derive=True)
    new = Signature.from_model(models.edited, derive=True)
    with (
        Probe(models.path, models.original, None, _TIMEOUT) as original,
        Probe(models.path, models.edited, None, _TIMEOUT) as edited,
    ):
        original.require_loaded()
        try:
            edited.require_loaded()
        except (FormatError, ExecutionError) as error:
            raise _failed(f"does not load: {error}") from None
        return _Verifier(models, old, new, original, edited).run(feeds)


class EditFails(ValidationError):
    """The edit could be made, but its result does not work."""


def _failed(how: str) -> EditFails:
    return EditFails(Problem("", "an edited model that works", f"one that {how}"))


class _Verifier:
    def __init__(self, models: EditedModel, old: Signature, new: Signature, original: Probe, edited: Probe):
        self._models, self._old, self._new = models, old, new
        self._original, self._edited = original, edited
        self._space = Space(new)

    def run(self, feeds: Mapping[str, Any] | None) -> dict[str, TypeInfo | None]:
        freed = self._freed_sizes()
        if feeds is None:
            search = Trials(self._space, self._run_original)
            base = search.first_working(self._models.original.graph, freed)
            call = search.good_feeds
        else:
            call = FeedChecker(self._new, dims="ignore").check(feeds).values
            base = Trial(self._space.sizes_in(call), self._run_original(call))
        if not base.works:
            cause = describe_failure(base, self._models.original.graph)
            note = f"give inputs that work, or turn the check off; {cause}"
            raise ValidationError(
                Problem("", "an original that runs on these inputs", "one that fails", note)
            )
        trials = [self._required(Trial(base.sizes, self._edited(call)))]
        self._require_agreement(call, base.reply, trials[0].reply)
        others = Trials(self._space, self._edited)
        others.good_feeds = call
        for name, size in freed.items():
            trials += self._at_new_sizes(others, base.sizes, name, size)
            self._require_own_rows(trials[0], trials[-1], name)
        for name in self._space.variables if freed or None in self._new.outputs.values() else ():
            trial = others.at({**base.sizes, name: base.sizes[name] + 2})  # To see what the outputs follow.
            trials += [trial] if trial.works else []
        return {name: self._true_type(name, info, trials) for name, info in self._new.outputs.items()}

    def _freed_sizes(self) -> dict[str, int]:
        """The variables of the edited model that were fixed in the original, with that size."""
        freed = {}
        for name, info in self._space.inputs.items():
            before = getattr(without_optional(self._old.inputs[self._old_name(name)]), "shape", None) or ()
            for axis, (was, dim) in enumerate(zip(before, getattr(info, "shape", None) or (), strict=False)):
                size = fixed_size(was)
                if size is not None and dim in (*self._space.variables, axis_name(name, axis)):
                    freed[dim] = size
        return freed

    def _old_name(self, name: str) -> str:
        return self._models.names.get(name, name)

    def _run_original(self, feeds: Mapping[str, Any]) -> Reply:
        types = self._old.inputs | self._old.overridable
        olds = {self._old_name(name): value for name, value in feeds.items()}
        return self._original({name: _cast(value, types[name]) for name, value in olds.items()})

    def _required(self, trial: Trial) -> Trial:
        if not trial.works:
            raise _failed(f"fails: {describe_failure(trial, self._models.edited.graph)}")
        return trial

    def _at_new_sizes(self, trials: Trials, base: Sizes, name: str, size: int) -> list[Trial]:
        """Both a double and a triple, since a network that halves its input takes only multiples."""
        low, high = self._space.bounds(name)
        sizes = [each for each in (2 * size or 2, 3 * size or 3) if low <= each <= high]
        sizes = sizes or [each for each in (size // 2,) if max(low, 1) <= each]
        return [self._required(trials.at({**base, name: each})) for each in sizes]

    def _require_own_rows(self, before: Trial, after: Trial, variable: str) -> None:
        """A Reshape to [1, -1] takes any batch without complaint, and joins its rows."""
        shapes = (getattr(info, "shape", None) or () for info in self._space.inputs.values())
        if not any(shape[:1] == (variable,) for shape in shapes):
            return
        graph = self._models.edited.graph
        for name, value in after.reply.outputs.items():
            old, new = (getattr(each, "shape", ()) for each in (before.reply.outputs[name], value))
            if old[:1] == new[:1] == (before.sizes[variable],) and np.prod(new) > np.prod(old):
                reshapes = [
                    node for node in dependencies(graph, [name])[0] if is_op(node, "Reshape", "Flatten")
                ]
                if reshapes:
                    suspect = (
                        f"the {reshapes[-1].op_type} node {node_title(reshapes[-1])!r} is the last to reshape"
                    )
                    raise _failed(f"joins the rows of {name!r}, giving the shape {list(new)}; {suspect}")

    def _require_agreement(self, call: Mapping[str, Any], before: Reply, after: Reply) -> None:
        again = self._run_original(call)
        for name, value in after.outputs.items():
            expected, repeated = (each.outputs.get(self._old_name(name)) for each in (before, again))
            if compare(repeated, expected, rtol=_TOLERANCE, atol=_TOLERANCE):
                continue  # The model is random.
            if isinstance(expected, list) and isinstance(value, np.ndarray):
                expected = self._as_matrix(name, expected, value)
            expected = _cast(expected, self._new.outputs[name])
            scale = _largest(expected)
            is_rounded = _is_whole(expected) and not _is_whole(before.outputs[self._old_name(name)])
            tolerance = max(_TOLERANCE, _epsilon(expected))
            mismatches = compare(value, expected, rtol=tolerance, atol=_TOLERANCE * scale)
            if mismatches and not (is_rounded and value.shape == expected.shape):
                raise _failed(f"gives another {name!r} than the original: {mismatches[0]}")

    def _as_matrix(self, name: str, maps: list[Any], like: Any) -> Any:
        labels = self._new.constraints.labels[name]
        return np.array([[row[label] for label in labels] for row in maps], np.float32).reshape(like.shape)

    def _true_type(self, name: str, declared: TypeInfo | None, trials: list[Trial]) -> TypeInfo | None:
        def without_made_up_names(_: int, dim: Dim) -> Dim:
            return None if dim in self._space.unnamed else dim

        return with_dims(observed_type(name, declared, trials), without_made_up_names)


def _cast(value: Any, info: TypeInfo | None) -> Any:
    tensor = without_optional(info)
    if not (isinstance(tensor, TensorInfo) and isinstance(value, np.ndarray)):
        return value
    with np.errstate(all="ignore"):
        return value.astype(tensor.element_type.dtype, copy=False)


def _is_whole(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biu"


def _largest(value: Any) -> float:
    if not isinstance(value, np.ndarray) or value.dtype.hasobject:
        return 1.0
    sizes = np.abs(value.astype(np.complex128))
    return float(sizes[np.isfinite(sizes)].max(initial=0.0))


def _epsilon(value: Any) -> float:
    """A generous step of a narrow float type, by which a cast may round the other way."""
    return 2.0 ** -(3 * value.itemsize) if isinstance(value, np.ndarray) and value.itemsize < 4 else 0.0
