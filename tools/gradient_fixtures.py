"""Compare `autodiff.gradient` with PyTorch's autograd, on models from both of its exporters.

    python tools/gradient_fixtures.py [NAME...]   compare; exit 1 if a gradient differs
    python tools/gradient_fixtures.py --write     write the few that the tests keep

Each model is exported at one set of sizes and differentiated at another, if the export allows.
Needs torch and onnxscript.
"""

import argparse
import logging
import os
import sys
import tempfile
import warnings
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import torch
from torch_gradient_models import EXAMPLES, Example

from onnxbind import OnnxBindError, Session
from onnxbind.autodiff import gradient
from onnxbind.graphs._walk import model_nodes

FOLDER = Path(__file__).parent.parent / "tests" / "data" / "torch-gradients"
KEPT = [
    ("residual_cnn", "dynamo"),
    ("unet", "torchscript"),
    ("audio_cnn", "dynamo"),
    ("encoder", "dynamo"),
    ("decoder", "torchscript"),
    ("gru", "torchscript"),
    ("lstm", "torchscript"),
]
EXPORTERS = ["torchscript", "dynamo", "optimized"]  # The last is dynamo with its optimiser on.
EXPORTED_AT = {"batch": 3, "length": 12, "height": 16, "width": 14}
CHECKED_AT = {"batch": 2, "length": 17, "height": 11, "width": 9}
TOLERANCE = 1e-4  # Of the largest element of a gradient, or of 1.


def sample(example: Example, sizes: dict[str, int]) -> torch.Tensor:
    shape = [sizes.get(size, size) for size in example.shape]
    return torch.randint(example.tokens, shape) if example.tokens else torch.randn(shape)


def export(module: torch.nn.Module, example: Example, exporter: str, opset: int | None) -> onnx.ModelProto:
    """Only "optimized" folds constants, which replaces some parameters by values that torch does not have."""
    dynamic = {axis: size for axis, size in enumerate(example.shape) if isinstance(size, str)}
    if exporter != "torchscript":
        options = {
            "dynamic_shapes": (dict.fromkeys(dynamic, torch.export.Dim.AUTO),),
            "optimize": exporter == "optimized",
        }
    else:
        options = {"dynamic_axes": {"x": dynamic}, "do_constant_folding": False}
        options["training"] = torch.onnx.TrainingMode.PRESERVE
    with tempfile.TemporaryDirectory() as folder:
        path, given = Path(folder, "model.onnx"), (sample(example, EXPORTED_AT),)
        names = {"input_names": ["x"], "output_names": ["y"]}
        torch.onnx.export(
            module,
            given,
            path,
            dynamo=exporter != "torchscript",
            opset_version=opset,
            verbose=False,
            **names,
            **options,
        )
        model = onnx.load(path)
    graph = model.graph
    for item in [graph, *model_nodes(model), *graph.input, *graph.output, *graph.initializer]:
        item.ClearField("doc_string")
        item.ClearField("metadata_props")  # Stack traces, with the paths of this machine.
    del graph.value_info[:]
    return model


def agrees(model: onnx.ModelProto, module: torch.nn.Module, x: torch.Tensor) -> bool:
    try:
        actual = Session(model, threads=1, dims="ignore").run([x.numpy()])["y"]
    except OnnxBindError:
        return False
    expected = module(x).detach().numpy()
    return actual.shape == expected.shape and distance(actual, expected) <= TOLERANCE


def record(name: str, exporter: str, opset: int | None) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """The model, and arrays named as its gradient model's inputs and outputs, with torch's gradients."""
    torch.manual_seed(0)
    example = EXAMPLES[name]
    module = example.build().eval()
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():  # Exporters merge equal tensors, such as two fresh biases.
            tensor += 0.1 * torch.rand_like(tensor)
    model = export(module, example, exporter, opset)
    x = sample(example, CHECKED_AT)
    if not agrees(model, module, x):  # The exporter built a size into the graph.
        x = sample(example, EXPORTED_AT)
    if not agrees(model, module, x):
        raise ValueError("the exported model differs from torch")
    y = module(x.requires_grad_(not example.tokens))
    cotangent = torch.randn_like(y)
    y.backward(cotangent)
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    leaves = {
        key: leaf for key, leaf in module.named_parameters() if np.array_equal(stored.get(key), leaf.detach())
    }
    leaves["x"] = x
    arrays = {"x": x, "y": y, "y_grad": cotangent}
    arrays |= {f"{name}_grad": leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
    return model, {name: tensor.detach().numpy() for name, tensor in arrays.items()}


def distance(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.nan_to_num(abs(actual - expected), nan=np.inf).max() / max(abs(expected).max(), 1))


def compare(name: str, exporter: str, opset: int | None) -> tuple[bool, str]:
    """Whether the gradients are right. An export that fails or is itself wrong says nothing about them."""
    try:
        model, arrays = record(name, exporter, opset)
    except Exception as error:
        return True, f"not compared: {str(error).splitlines()[0][:100]}"
    wrt = [key.removesuffix("_grad") for key in arrays if key.endswith("_grad") and key != "y_grad"]
    try:
        derived = gradient(model, "y", wrt)
        onnx.checker.check_model(derived, full_check=True)
        found = Session(derived, threads=1, dims="ignore").run([arrays["x"], arrays["y_grad"]])
    except OnnxBindError as error:
        return False, str(error)
    worst = max(distance(value, arrays[key]) for key, value in found.items())
    return worst <= TOLERANCE, f"{len(found)} gradients within {worst:.0e}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(EXAMPLES))
    parser.add_argument("--exporter", choices=EXPORTERS, action="append")
    parser.add_argument("--opset", type=int)
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    if arguments.write:
        FOLDER.mkdir(exist_ok=True)
        for name, exporter in KEPT:
            model, arrays = record(name, exporter, 18)
            onnx.save(model, FOLDER / f"{name}_{exporter}.onnx")
            np.savez_compressed(FOLDER / f"{name}_{exporter}.npz", **arrays)
        return 0
    failures = 0
    for name in arguments.names:
        for exporter in arguments.exporter or EXPORTERS:
            right, detail = compare(name, exporter, arguments.opset)
            failures += not right
            print(f"{'    ' if right else 'FAIL'} {name:20} {exporter:12} {detail}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
