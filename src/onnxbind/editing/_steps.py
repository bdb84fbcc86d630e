"""An edit from start to end. Each step is verified against the model that it was given.

The boundary is changed first, while each freed batch is held at its traced size. Then the batches are freed,
the signature is mended, and the containers are lowered.
"""

from collections.abc import Callable
from typing import Any, Self

from onnx import ModelProto

from onnxbind._util import listed, warn
from onnxbind.editing._batch import BatchFreeing, FreedBatch, described, pinned_batch, rows_in
from onnxbind.editing._bench import Bench, EditFails
from onnxbind.editing._changes import Changes, ModelEditor
from onnxbind.editing._mend import Correction, Mender, corrections, with_true_types
from onnxbind.editing._store import Store
from onnxbind.editing._verify import BoundaryCheck
from onnxbind.errors import OnnxBindError, Problem, SignatureWarning, ValidationError
from onnxbind.graphs import ModelSource, has_type, lower_containers, naming_file
from onnxbind.typeinfo import Change, Signature
from onnxbind.values import original_signature, pack_inputs, unpack_outputs
from onnxbind.workers import Space, Values


class Edit:
    """After `run`, `changes` says how the signature differs by request, and `corrections` what was mended.

    `notes` has what else a user should know. The model's weights stay in `store`.
    """

    def __init__(self, source: ModelSource, *, inputs: Any, encoding: str | None, verify: bool) -> None:
        self.store = Store(source)
        self.changes: list[Change] = []
        self.corrections: list[Correction] = []
        self.notes: list[str] = []
        self._source = source
        self._verify = verify
        self._bench = Bench(self.store, inputs, encoding)
        self._real: Values | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bench.close()
        self.store.close()

    def run(self, changes: Changes) -> ModelProto:
        with naming_file(self._source):
            model = self._edited(changes)
        by_cause: dict[str, list[str]] = {}
        for name, cause in self._bench.unverified.items():
            by_cause.setdefault(cause, []).append(name)
        for cause, names in by_cause.items():
            warn(SignatureWarning(f"the output {listed(names)} could not be verified: {cause}"))
        return model

    def _edited(self, changes: Changes) -> ModelProto:
        source = self.store.model
        _require_own_boundary(source, changes)
        if changes.mend:
            source = self._retyped(source)
        model = self._as_requested(source, changes, [])
        self.changes = _differences(source, model)
        if changes.mend:
            model = self._mended(model)
        untyped = [value.name for value in model.graph.output if not has_type(value)]
        if untyped:
            note = "nothing tells it, so give it with the types"
            raise ValidationError(Problem(name, "a type", "none", note) for name in untyped)
        return self._lowered(model) if changes.tensors_only else model

    def _as_requested(self, source: ModelProto, changes: Changes, not_rows: list[str | None]) -> ModelProto:
        editor = ModelEditor(source, changes, not_rows)
        model = editor.model
        if self._verify or changes.mend or editor.batches:
            self._real = self._bench.real_call(editor.signature)
        if self._verify and editor.needs_a_run:
            BoundaryCheck(self._bench, editor).run(self._real_with(editor.batches))
        for place, batch in enumerate(editor.batches):
            try:
                model = self._with_batch(model, batch, editor.batches[place + 1 :])
            except EditFails:
                if not batch.may_be_a_set:
                    raise
                return self._as_requested(source, changes, [*not_rows, batch.name])
        for batch in editor.free_batches if self._verify else ():
            if pinned := pinned_batch(self._bench, model, batch, self._real):
                pinned.hold(model.graph)
                model = self._with_batch(model, pinned, [])
        editor.dimensions.require_asked(model)
        return model

    def _retyped(self, source: ModelProto) -> ModelProto:
        model = with_true_types(self._bench, source)
        if model is not source:
            loads = Correction("the runtime refused the model for a declared type, and now loads it")
            self.corrections += [loads, *corrections(source, model, {})]
        return model

    def _real_with(self, held: list[FreedBatch]) -> Values | None:
        """The real call, with the traced number of rows in these batches."""
        if self._real is None:
            return None
        call = dict(self._real)
        for batch in held:
            call = rows_in(call, batch, range(batch.traced))
        return call

    def _with_batch(self, held: ModelProto, batch: FreedBatch, later: list[FreedBatch]) -> ModelProto:
        try:
            freeing = BatchFreeing(self._bench, held, batch, self._real_with(later))
            result = freeing.rewrite()
        except OnnxBindError as error:
            if self._verify:
                raise
            warn(
                SignatureWarning(f"the batch is only declared, as the graph could not be rewritten: {error}")
            )
            batch.declare_only(held.graph)
            return held
        if self._verify:
            freeing.verify(result)
        if result.remarks.by_row:
            self.notes.append(f"a Scan runs {described(result.remarks.by_row)} once for each row")
        return result.model

    def _mended(self, source: ModelProto) -> ModelProto:
        mender = Mender(self._bench, self._real)
        model = mender.run(source, needs_evidence=self._verify)
        mended = list(corrections(source, model, mender.lost))
        self.corrections += mended
        if mended and self._verify:
            self._require_same(model, source, model, dict, dict)
        for text in mender.remaining:
            warn(SignatureWarning(f"no declaration mends this, so `check` still reports it: {text}"))
        return model

    def _lowered(self, source: ModelProto) -> ModelProto:
        model = ModelProto()
        model.CopyFrom(source)
        lower_containers(model)
        signature = Signature.from_model(model)
        if signature == Signature.from_model(source):
            self.notes.append("the model has no sequence, map or optional to lower")
        elif self._verify:
            self._require_same(
                source,
                source,
                model,
                lambda call: pack_inputs(signature, call),
                lambda results: unpack_outputs(signature, results),
            )
        self.changes += _differences(source, model)
        return model

    def _require_same(
        self,
        typed: ModelProto,
        before: ModelProto,
        after: ModelProto,
        pack: Callable[[Values], Values],
        unpack: Callable[[Values], Values],
    ) -> None:
        """For a step that changes no number. The calls fit the signature of `typed`."""
        bench = self._bench
        bench.load_original(before)
        bench.load_edited(after)
        signature = Signature.from_model(typed, derive=True)
        calls, expected = bench.calls(typed, signature, bench.before.probe, self._real)
        space = Space(Signature.from_model(after))
        actual = [unpack(bench.run_edited(after, pack(call), space).reply.outputs) for call in calls]
        again = bench.before.run(calls[0]).outputs
        bench.require_agreement(bench.run_of(typed, calls, expected), actual, again)


def _require_own_boundary(model: ModelProto, changes: Changes) -> None:
    """The record of a lowered model's containers would be untrue after any other change."""
    if any(changes._replace(tensors_only=False)) and original_signature(Signature.from_model(model)):
        note = "edit the model that it was made from, and lower that"
        raise ValidationError(Problem("", "a model with its own types", "one that has only tensors", note))


def _differences(before: ModelProto, after: ModelProto) -> list[Change]:
    return Signature.from_model(before, derive=True).diff(Signature.from_model(after, derive=True))
