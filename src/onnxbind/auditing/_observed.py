"""The signature as the calls showed it."""

from collections.abc import Sequence

import attrs

from onnxbind.auditing._formulas import observed_type
from onnxbind.auditing._survey import Survey
from onnxbind.typeinfo import Constraints, Dim, OptionalInfo, Signature
from onnxbind.values import dimension_names
from onnxbind.workers import Space, with_dims


def observed_signature(space: Space, surveys: Sequence[Survey]) -> Signature:
    """It restricts a size only where every setting of the model's switches does."""
    declared = space.declared
    working = [trial for survey in surveys for trial in survey.working()]
    outputs = {name: observed_type(name, info, working) for name, info in declared.outputs.items()}
    true_dims = {
        name: dim
        for name, dim in surveys[0].true_dims.items()
        if all(survey.true_dims.get(name) == dim for survey in surveys)
    }
    constraints = _constraints(space, surveys)
    referred_to = {*true_dims.values(), *dimension_names(outputs.values())}
    referred_to.update(constraints.ranges, constraints.multiples)

    def true_dim(_: int, dim: Dim) -> Dim:
        if isinstance(dim, str):
            dim = true_dims.get(dim, dim)
        if dim in space.unnamed and dim not in referred_to:
            return None
        return dim

    inputs = {}
    for name, info in space.inputs.items():
        present = declared.inputs[name] if name in space.packed else with_dims(info, true_dim)
        is_optional = isinstance(declared.inputs[name], OptionalInfo)
        inputs[name] = OptionalInfo(present) if present and is_optional else present
    true_outputs = {name: with_dims(info, true_dim) for name, info in outputs.items()}
    return attrs.evolve(declared, inputs=inputs, outputs=true_outputs, constraints=constraints)


def _constraints(space: Space, surveys: Sequence[Survey]) -> Constraints:
    stated = space.declared.constraints
    ranges = dict(stated.ranges)
    multiples = dict(stated.multiples)
    for name, extent in surveys[0].extents.items():
        if any(survey.extents.get(name) != extent for survey in surveys):
            continue
        if extent.step > 1:
            multiples[name] = extent.step
        # A range under the name of an input would be that of its elements.
        if (extent.lowest or extent.highest) and name not in space.inputs:
            low, high = ranges.get(name, (None, None))
            ranges[name] = (extent.lowest or low, extent.highest or high)
    return attrs.evolve(stated, ranges=ranges, multiples=multiples)
