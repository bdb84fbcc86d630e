"""How many changes to real models `compare` finds with no `--inputs`.

Each change is one weight, attribute, operator or category, or a mask that is ignored. It counts only if plain
onnxruntime shows that it alters the results of the model's own real call. The models are those under
`tests/data`, and the pipelines that `tools/fixtures/pipelines.py` writes into a folder.

    python -m tools.bench.verdicts --pipelines DIR --changes 100 --seed 0
"""

import argparse
import itertools
import json
import os
from collections import Counter
from pathlib import Path
from typing import NamedTuple

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
from onnx import AttributeProto, helper, numpy_helper

from onnxbind.conformance import compare_models
from onnxbind.testdata_loader import load_case

DATA = Path(__file__).parents[2] / "tests" / "data"
ALTERED = 1e-3  # The share of an output's largest element by which a real call must move.
TRIES = 30

OTHER_OPERATORS = {
    "Add": "Sub",
    "Sub": "Add",
    "Mul": "Div",
    "Div": "Mul",
    "Relu": "Elu",
    "Sigmoid": "HardSigmoid",
    "Tanh": "Softsign",
    "Erf": "Tanh",
    "Sin": "Cos",
    "Cos": "Sin",
    "Neg": "Abs",
    "Sqrt": "Abs",
    "Softmax": "Hardmax",
    "HardSwish": "Relu",
    "ReduceMean": "ReduceMax",
    "GlobalAveragePool": "GlobalMaxPool",
    "Less": "Greater",
    "And": "Or",
}
NUMBERS = ("weights", "coefficients", "intercepts", "nodes_values", "offset", "scale", "imputed_value_floats")
NAMES = ("cats_", "keys_", "_vocabulary", "pool_", "classlabels_strings")
SWAPPED = {
    b"BRANCH_LEQ": b"BRANCH_GT",
    b"BRANCH_LT": b"BRANCH_GTE",
    b"BRANCH_GT": b"BRANCH_LEQ",
    b"BRANCH_EQ": b"BRANCH_NEQ",
    b"L2": b"L1",
    b"L1": b"L2",
    b"LOGISTIC": b"NONE",
    b"SOFTMAX": b"LOGISTIC",
    b"LOWER": b"UPPER",
    b"TF": b"IDF",
    b"nearest": b"linear",
}


class Subject(NamedTuple):
    name: str
    model: onnx.ModelProto
    call: dict


class Planted(NamedTuple):
    subject: Subject
    kind: str
    place: str
    model: onnx.ModelProto


def subjects(pipelines=None):
    for folder in sorted((DATA / "architectures").iterdir()):
        stored = np.load(folder / "data.npz")
        call = {name[3:]: stored[name] for name in stored if name.startswith("in:")}
        yield Subject(folder.name, onnx.load(folder / "model.onnx"), call)
    for path in sorted((DATA / "exported-models").glob("*/model.onnx")):
        case = load_case(path.parent)
        yield Subject(path.parent.name, case.model, dict(next(iter(case.data_sets)).inputs))
    for path in sorted(pipelines.glob("*.onnx")) if pipelines else ():
        yield Subject(path.stem, onnx.load(path), real_call(path))


def real_call(path):
    if path.with_suffix(".json").exists():
        return json.loads(path.with_suffix(".json").read_text(encoding="utf-8"))
    arrays = np.load(path.with_suffix(".npz"))
    return {
        name: array.astype(object) if array.dtype.kind == "U" else array for name, array in arrays.items()
    }


def chosen(items, rng):
    return items[rng.integers(len(items))] if items else None


def attributes(model):
    return [(node, each) for node in model.graph.node for each in node.attribute]


def change_weight(model, rng):
    """One element moves by the size of its tensor's elements."""
    tensors = [each for each in model.graph.initializer if each.data_type in (1, 2, 3, 10, 11) and each.dims]
    lists = [each for _, each in attributes(model) if each.floats and each.name.endswith(NUMBERS)]
    target = chosen(tensors + lists, rng)
    if target is None:
        return None
    is_list = isinstance(target, AttributeProto)
    array = np.array(target.floats if is_list else numpy_helper.to_array(target))
    place = rng.integers(array.size)
    if array.dtype.kind == "f":
        array.flat[place] += max(array.std(), abs(array.flat[place]) / 2, 0.02)
    else:
        array.flat[place] ^= 64
    if is_list:
        target.floats[:] = array
    else:
        target.CopyFrom(numpy_helper.from_array(array, target.name))
    return f"{target.name}[{place}]"


def change_attribute(model, rng):
    kinds = (AttributeProto.FLOAT, AttributeProto.INT)
    found = [
        (node, each)
        for node, each in attributes(model)
        if (each.type in kinds and each.name != "to") or each.s in SWAPPED or each.name == "nodes_modes"
    ]
    if not found:
        return None
    node, target = chosen(found, rng)
    if target.type == AttributeProto.FLOAT:
        target.f *= 1000 if target.name == "epsilon" else 1.25
    elif target.type == AttributeProto.INT:
        target.i = 1 - target.i if target.i in (0, 1) else target.i - 1
    elif target.strings:
        place = rng.integers(len(target.strings))
        target.strings[place] = SWAPPED.get(target.strings[place], target.strings[place])
    else:
        target.s = SWAPPED[target.s]
    return f"{node.output[0]}.{target.name}"


def change_operator(model, rng):
    node = chosen([each for each in model.graph.node if each.op_type in OTHER_OPERATORS], rng)
    if node is None:
        return None
    node.op_type = OTHER_OPERATORS[node.op_type]
    return node.output[0]


def change_category(model, rng):
    """One gets another name, or two change places."""
    found = [each for _, each in attributes(model) if any(word in each.name for word in NAMES)]
    target = chosen([each for each in found if len(each.strings or each.ints) > 1], rng)
    if target is None:
        return None
    items = target.strings or target.ints
    first, second = rng.choice(len(items), 2, replace=False)
    if rng.random() < 0.5:
        items[first], items[second] = items[second], items[first]
    else:
        items[first] += b"x" if target.strings else 1000
    return f"{target.name}[{first}]"


def drop_mask(model, rng):
    graph = model.graph
    mask = next((value.name for value in graph.input if "mask" in value.name), None)
    if mask is None:
        return None
    for node in graph.node:
        node.input[:] = ["ones" if name == mask else name for name in node.input]
    one = numpy_helper.from_array(np.int64([1]))
    graph.node.insert(0, helper.make_node("ConstantOfShape", ["mask_shape"], ["ones"], value=one))
    graph.node.insert(0, helper.make_node("Shape", [mask], ["mask_shape"]))
    return mask


CHANGES = {
    "weight": change_weight,
    "attribute": change_attribute,
    "operator": change_operator,
    "category": change_category,
    "mask": drop_mask,
}


def results(model, call):
    """Each output as a list of its numbers or texts. None if the model does not run."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    try:
        outputs = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, call)
    except Exception:
        return None
    return [np.array(list(flattened(output))) for output in outputs]


def flattened(value):
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from flattened(item)
    elif value is not None:
        yield from np.ravel(value).tolist()


def is_altered(before, after):
    if before.shape != after.shape or before.dtype.kind != "f":
        return not np.array_equal(before, after)
    return bool(before.size) and np.abs(before - after).max() > ALTERED * np.abs(before).max()


def planted(subject, kind, rng):
    """A change of this kind that runs and alters a result, if one is found."""
    before = results(subject.model, subject.call)
    for _ in range(TRIES if before else 0):
        model = onnx.ModelProto.FromString(subject.model.SerializeToString())
        place = CHANGES[kind](model, rng)
        if place is None:
            return None
        after = results(model, subject.call)
        if after and any(map(is_altered, before, after)):
            return Planted(subject, kind, place, model)
    return None


def changes(all_subjects, seed):
    """Endless. The kinds take turns, each on a model drawn by chance."""
    rng = np.random.default_rng(seed)
    for kind in itertools.cycle(CHANGES):
        found = (planted(all_subjects[place], kind, rng) for place in rng.permutation(len(all_subjects)))
        yield from itertools.islice(filter(None, found), 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pipelines", type=Path)
    parser.add_argument("--changes", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    verdicts = Counter()
    everything = changes(list(subjects(arguments.pipelines)), arguments.seed)
    for change in itertools.islice(everything, arguments.changes):
        verdict = compare_models(change.model, change.subject.model).verdict
        verdicts[verdict] += 1
        if verdict != "different":
            print(f"{verdict}: {change.kind} {change.place} of {change.subject.name}", flush=True)
    print(dict(verdicts))


if __name__ == "__main__":
    main()
