"""Running an edited model beside its original.

Both make one call that the original takes, and the judge of `compare` holds the edited model's outputs to the
original's. Then the edited model runs at new sizes of each dimension that the edit has freed. Those calls
also show what its outputs should be declared as.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto

from onnxbind._util import StrPath
from onnxbind.auditing import observed_type
from onnxbind.comparing import Judge, Run, opened
from onnxbind.errors import Problem, UnsupportedError, ValidationError
from onnxbind.graphs import dependencies, is_op, node_title
from onnxbind.typeinfo import Dim, Signature, TensorInfo, TypeInfo, fixed_size, without_optional
from onnxbind.values import FeedChecker
from onnxbind.workers import KnownValues, Reply, Sizes, Space, Trial, Trials, Values, WorkerSession, with_dims

_TIMEOUT = 300.0


class EditedModel(NamedTuple):
    """Both models keep their external data in `folder`. `old_names` has those of what was renamed."""

    folder: StrPath | None
    original: ModelProto
    edited: ModelProto
    old_names: Mapping[str, str]


class EditFails(ValidationError):
    """The edit could be made, but its result does not work."""


def verify_edit(models: EditedModel, feeds: Values | None) -> dict[str, TypeInfo | None]:
    """Raise unless both models agree and the freed sizes work. Gives the outputs' types, as observed."""
    with WorkerSession(timeout=_TIMEOUT) as original, WorkerSession(timeout=_TIMEOUT) as edited:
        original.load(models.original, models.folder).raise_failure()
        loading = edited.load(models.edited, models.folder)
        if isinstance(loading.error, UnsupportedError):
            raise loading.error
        if loading.failure:
            raise _failed(f"does not load: {loading.failure}")
        return _Verifier(models, original, edited).run(feeds)


def _failed(how: str) -> EditFails:
    return EditFails(Problem("", "an edited model that works", f"one that {how}"))


class _Verifier:
    def __init__(self, models: EditedModel, original: WorkerSession, edited: WorkerSession) -> None:
        self._models = models
        self._original = original
        self._edited = edited
        self._old = Signature.from_model(models.original, derive=True)
        self._new = Signature.from_model(models.edited, derive=True)
        self._space = Space(self._new, known=KnownValues([models.edited.graph]))

    def run(self, feeds: Values | None) -> dict[str, TypeInfo | None]:
        freed = self._freed_sizes()
        call, base = self._first_call(feeds, freed)
        first = self._required(Trial(base.sizes, self._edited.probe(call)))
        trials = [first]
        others = Trials(self._space, self._edited.probe, call)
        for name, size in freed.items():
            trials += self._at_new_sizes(others, base.sizes, name, size)
            self._require_own_rows(first, trials[-1], name)
        if freed or None in self._new.outputs.values():  # See which sizes the outputs follow.
            larger = [others.at({**base.sizes, name: size + 2}) for name, size in base.sizes.items()]
            trials += [trial for trial in larger if trial.works]
        # This comes last, as it may load other models in the workers.
        self._require_agreement(call, base.reply.outputs, first.reply.outputs)
        return {name: self._true_type(name, info, trials) for name, info in self._new.outputs.items()}

    def _freed_sizes(self) -> dict[str, int]:
        """The variables of the edited model that were fixed in the original, with that size."""
        freed = {}
        for name, info in self._space.inputs.items():
            before = without_optional(self._old.inputs[self._old_name(name)])
            for was, dim in zip(_shape(before), _shape(info), strict=False):
                size = fixed_size(was)
                if size is not None and dim in self._space.variables:
                    freed[dim] = size
        return freed

    def _first_call(self, feeds: Values | None, freed: Sizes) -> tuple[Values, Trial]:
        """A call of the edited model that the original takes too, and the original's trial of it."""
        if feeds is None:
            search = Trials(self._space, self._run_original)
            base = search.first_working(self._models.original.graph, freed)
            call = search.good_feeds
        else:
            call = FeedChecker(self._new, dims="ignore").check(feeds).values
            base = Trial(self._space.sizes_in(call), self._run_original(call))
        if not base.works:
            cause = base.describe_failure(self._models.original.graph)
            note = f"give inputs that work, or turn the check off; {cause}"
            raise ValidationError(
                Problem("", "an original that runs on these inputs", "one that fails", note)
            )
        return call, base

    def _old_name(self, name: str) -> str:
        return self._models.old_names.get(name, name)

    def _run_original(self, feeds: Values) -> Reply:
        return self._original.probe(self._for_original(feeds))

    def _for_original(self, feeds: Values) -> Values:
        types = self._old.inputs | self._old.overridable
        olds = {self._old_name(name): value for name, value in feeds.items()}
        return {name: _cast(value, types[name]) for name, value in olds.items()}

    def _required(self, trial: Trial) -> Trial:
        if not trial.works:
            raise _failed(f"fails: {trial.describe_failure(self._models.edited.graph)}")
        return trial

    def _at_new_sizes(self, trials: Trials, base: Sizes, name: str, size: int) -> list[Trial]:
        """Both a double and a triple, since a network that halves its input takes only multiples."""
        low, high = self._space.bounds(name)
        sizes = [each for each in (2 * max(size, 1), 3 * max(size, 1)) if low <= each <= high]
        if not sizes and size // 2 >= max(low, 1):
            sizes = [size // 2]
        return [self._required(trials.at({**base, name: each})) for each in sizes]

    def _require_own_rows(self, before: Trial, after: Trial, variable: str) -> None:
        """A Reshape to [1, -1] takes any batch without complaint, and joins its rows."""
        if not any(shape[:1] == (variable,) for shape in self._space.shapes.values()):
            return
        rows = (before.sizes[variable],)
        for name, value in after.reply.outputs.items():
            old = _shape(before.reply.outputs[name])
            new = _shape(value)
            if old[:1] != rows or new[:1] != rows or math.prod(new) <= math.prod(old):
                continue
            on_the_way, _ = dependencies(self._models.edited.graph, [name])
            for node in reversed(on_the_way):
                if is_op(node, "Reshape", "Flatten"):
                    suspect = f"the {node.op_type} node {node_title(node)!r} is the last to reshape"
                    raise _failed(f"joins the rows of {name!r}, giving the shape {list(new)}; {suspect}")

    def _require_agreement(self, call: Values, before: Values, after: Values) -> None:
        again = self._run_original(call).outputs or before  # If it fails, nothing shows that it is random.
        olds = {name: self._old_name(name) for name in after}
        expected = {old: self._as_edited(name, before[old], after[name]) for name, old in olds.items()}
        tested = Run(self._models.edited, [call], [after], partial(opened, self._edited, self._models.folder))
        trusted = Run(self._models.original, [self._for_original(call)], [expected], self._open_original)
        every_output = Judge(tested, trusted, olds)
        partners = {
            name: old
            for name, old in olds.items()
            if not every_output.is_random(name, before[old], again[old])
            and not _is_cut_to_whole(before[old], expected[old], after[name])
        }
        for name, judgment in Judge(tested, trusted, partners).judgments().items():
            if judgment.differs:
                raise _failed(f"gives another {name!r} than the original: {judgment}")

    def _open_original(self, model: ModelProto) -> Callable[[Values], Values]:
        run = opened(self._original, self._models.folder, model)
        return lambda feeds: {name: self._without_zipmap(value) for name, value in run(feeds).items()}

    def _as_edited(self, name: str, value: Any, like: Any) -> Any:
        """An output of the original, in the form that the edit should give it."""
        if isinstance(value, list) and isinstance(like, np.ndarray):
            value = _matrix(value, self._new.constraints.labels[name])
        return _cast(value, self._new.outputs[name])

    def _without_zipmap(self, value: Any) -> Any:
        """The same for a shaken copy of the original, whose outputs have other names."""
        for name, labels in self._new.constraints.labels.items():
            is_matrix = isinstance(self._new.outputs[name], TensorInfo)
            if is_matrix and isinstance(value, list) and all(set(row) == set(labels) for row in value):
                return _matrix(value, labels)
        return value

    def _true_type(self, name: str, declared: TypeInfo | None, trials: list[Trial]) -> TypeInfo | None:
        def without_made_up_names(_: int, dim: Dim) -> Dim:
            return None if dim in self._space.unnamed else dim

        return with_dims(observed_type(name, declared, trials), without_made_up_names)


def _shape(item: Any) -> tuple[Any, ...]:
    """The shape of a tensor or of its type. Anything else has none."""
    return getattr(item, "shape", None) or ()


def _cast(value: Any, info: TypeInfo | None) -> Any:
    tensor = without_optional(info)
    if not (isinstance(tensor, TensorInfo) and isinstance(value, np.ndarray)):
        return value
    with np.errstate(all="ignore"):
        return value.astype(tensor.element_type.dtype, copy=False)


def _matrix(rows: list[dict[Any, float]], labels: Sequence[str | int]) -> Any:
    scores = [[row[label] for label in labels] for row in rows]
    return np.array(scores, np.float32).reshape(-1, len(labels))


def _is_cut_to_whole(before: Any, expected: Any, after: Any) -> bool:
    """Whether a cast cuts floats to whole numbers, where the last bit can make a whole step."""
    return _is_whole(expected) and not _is_whole(before) and expected.shape == after.shape


def _is_whole(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biu"
