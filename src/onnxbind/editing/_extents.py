"""The sizes that a freed length really takes, such as multiples of 32 up to 512. An audit finds them."""

from collections.abc import Sequence

import attrs
from onnx import ModelProto

from onnxbind._util import warn
from onnxbind.auditing import observe
from onnxbind.editing._bench import Bench, failed
from onnxbind.editing._declaring import without_output_sizes
from onnxbind.errors import SignatureWarning
from onnxbind.graphs import state_constraints
from onnxbind.typeinfo import Signature
from onnxbind.values import size_rule
from onnxbind.workers import Sizes, Space, Trial, Values


def state_extents(
    bench: Bench, model: ModelProto, freed: Sizes, real: Values | None, trials: Sequence[Trial]
) -> list[Trial]:
    """State them in `model`. `freed` has the old sizes. Gives those `trials` and audit's calls that fit."""
    observation = observe(*bench.store.for_workers(without_output_sizes(model)), real=real)
    found = observation.audit.observed.constraints
    signature = Signature.from_model(model)
    known = Signature.from_model(model, derive=True).constraints
    ranges = dict(signature.constraints.ranges)
    multiples = dict(signature.constraints.multiples)
    for name in [name for name in freed if name not in observation.unnamed]:
        if not size_rule(name, found, {}).allows(freed[name]):
            continue  # The model cut its input already at the size that it was traced with.
        if found.ranges.get(name) == (freed[name], freed[name]):
            raise failed(f"needs all of {name} up to its old size, {freed[name]}, and uses no more")
        if found.ranges.get(name) != known.ranges.get(name):
            ranges[name] = found.ranges[name]
        if name in found.multiples:
            multiples[name] = found.multiples[name]
    constraints = attrs.evolve(signature.constraints, ranges=ranges, multiples=multiples)
    state_constraints(model, constraints)
    for question in observation.audit.undecided:
        warn(SignatureWarning(f"the audit of the freed sizes could not tell: {question}"))
    space = Space(attrs.evolve(signature, constraints=constraints))
    audited = [trial for trial in observation.working if trial.sizes.keys() == set(space.variables)]
    return [trial for trial in (*trials, *audited) if space.allows(trial.sizes)]
