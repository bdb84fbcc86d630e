"""Generate artifacts with onnxruntime-training 1.19.2, and record what it computes from them.

Run it in an environment of its own, with onnxruntime-training-cpu==1.19.2, onnx==1.16.2 and torch:

    python tools/record_legacy.py tests/data/ort-training-1.19-operators.tar.xz

For each recipe of legacy_models.py the archive gets the training and eval models, the checkpoint and
`golden.npz`. That has one batch (`input/<name>`), its `loss` and `gradient/<parameter>`, and after that step
`frozen/<parameter>` and `eval_loss`. Where 1.19.2 fails on its own graph, the values are PyTorch's.
The first recipe also gets a nominal checkpoint, and for each of OPTIMIZERS its model and the checkpoint after
three steps on that batch.
"""

import io
import os
import sys
import tarfile
import tempfile
import warnings
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import torch
from legacy_models import RECIPES, Recipe
from onnxruntime.training import artifacts, onnxblock
from onnxruntime.training.api import CheckpointState, Module, Optimizer

BATCH = 3
# 1.19.2 makes an invalid graph when these have fewer inputs and outputs.
ARITY = {"LayerNormalization": (0, 3), "LSTM": (8, 3), "GRU": (6, 2), "SoftmaxCrossEntropyLoss": (0, 2)}
OPTIMIZERS = {
    "decaying": onnxblock.optim.AdamW(betas=(0.8, 0.9), eps=1e-3, weight_decay=0.5),
    "uncorrected": onnxblock.optim.AdamW(bias_correction=False),
    "clipped": onnxblock.optim.AdamW(eps=0.1, clip_grad=onnxblock.optim.ClipGradNorm(0.05)),
    "sgd_clipped": onnxblock.optim.SGD(clip_grad=onnxblock.optim.ClipGradNorm(0.05)),
}


def export(module: torch.nn.Module, x: torch.Tensor, recipe: Recipe) -> onnx.ModelProto:
    file = io.BytesIO()
    batch = {"x": {0: "batch"}, "y": {0: "batch"}} if recipe.dynamic else None
    mode = torch.onnx.TrainingMode.TRAINING
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": batch}
    torch.onnx.export(
        module,
        x,
        file,
        opset_version=recipe.opset,
        training=mode,
        do_constant_folding=False,
        dynamo=False,
        **names,
    )
    model = onnx.load_from_string(file.getvalue())
    for node in model.graph.node:
        inputs, outputs = ARITY.get(node.op_type, (0, 0))
        node.input.extend([""] * (inputs - len(node.input)))
        node.output.extend(f"{node.name}_output_{index}" for index in range(len(node.output), outputs))
        if node.op_type == "Constant" and (tensor := node.attribute[0].t).data_type == tensor.UINT8:
            tensor.int32_data.extend(tensor.raw_data)  # 1.19.2 cannot read a zero point from raw_data.
            tensor.ClearField("raw_data")
    declared = model.graph.output[0].type.tensor_type.shape.dim
    for dim, size in list(zip(declared, module(x).shape, strict=True))[recipe.dynamic :]:
        dim.dim_value = size
    return model


def run_old_runtime(folder: Path, feeds: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    state = CheckpointState.load_checkpoint(folder / "checkpoint")
    evaluating = onnx.load(folder / "eval_model.onnx")
    for node in evaluating.graph.node:
        if node.op_type == "BatchNormalization":  # 1.19.2 refuses the further outputs that it left there.
            del node.output[1:]
    with tempfile.TemporaryDirectory() as mended:
        onnx.save(evaluating, Path(mended, "eval.onnx"))
        module = Module(folder / "training_model.onnx", state, Path(mended, "eval.onnx"))
    golden = {"loss": module(*feeds.values()).copy()}
    for name, parameter in state.parameters:
        if parameter.requires_grad:
            golden[f"gradient/{name}"] = parameter.grad.copy()
        else:
            golden[f"frozen/{name}"] = parameter.data.copy()
    return golden | {"eval_loss": module.eval()(*feeds.values()).copy()}


def run_torch(
    module: torch.nn.Module, x: torch.Tensor, label: torch.Tensor, loss: str
) -> dict[str, np.ndarray]:
    value = getattr(torch.nn, loss)()(module(x), label)
    value.backward()
    golden = {f"gradient/{name}": parameter.grad.numpy() for name, parameter in module.named_parameters()}
    return golden | {"loss": value.detach().numpy(), "eval_loss": value.detach().numpy()}


def record(recipe: Recipe, folder: Path) -> None:
    torch.manual_seed(0)
    module = recipe.build()
    with (
        torch.no_grad()
    ):  # The exporter merges parameters that are equal, as fresh normalisation layers' are.
        for tensor in module.state_dict().values():
            if tensor.is_floating_point():
                tensor += torch.rand_like(tensor) / 10
    shape = (BATCH, *recipe.shape)
    x = torch.randint(recipe.tokens, shape) if recipe.tokens else torch.randn(shape)
    y = module(x)
    classes = recipe.loss == "CrossEntropyLoss"
    label = torch.randint(y.shape[1], (BATCH,)) if classes else torch.rand_like(y)
    model = export(module, x, recipe)
    names = [tensor.name for tensor in model.graph.initializer]
    trainable = [
        name for name, _ in module.named_parameters() if name in names and not name.startswith(recipe.frozen)
    ]
    frozen = [name for name in names if name not in trainable]
    loss = artifacts.LossType[recipe.loss] if recipe.loss else None
    artifacts.generate_artifacts(model, trainable, frozen, loss, artifact_directory=folder)
    feeds = {"x": x.numpy()} | ({"labels" if classes else "target": label.numpy()} if loss else {})
    golden = run_old_runtime(folder, feeds) if recipe.runs else run_torch(module, x, label, recipe.loss)
    np.savez(folder / "golden.npz", **golden, **{f"input/{name}": value for name, value in feeds.items()})


def record_optimizers(folder: Path) -> None:
    batch = [value for name, value in np.load(folder / "golden.npz").items() if name.startswith("input/")]
    start = CheckpointState.load_checkpoint(folder / "checkpoint")
    parameters = [onnx.numpy_helper.from_array(value.data, name) for name, value in start.parameters], []
    onnxblock.save_checkpoint(parameters, folder / "nominal_checkpoint", nominal_checkpoint=True)
    for name, block in OPTIMIZERS.items():
        with onnxblock.empty_base(opset_version=17):
            block(parameters)
            onnx.save(block.to_model_proto(), folder / f"{name}.onnx")
        state = CheckpointState.load_checkpoint(folder / "checkpoint")
        module = Module(folder / "training_model.onnx", state)
        optimizer = Optimizer(folder / f"{name}.onnx", module)
        optimizer.set_learning_rate(0.1)
        for _ in range(3):
            module(*batch)
            optimizer.step()
            module.lazy_reset_grad()
        CheckpointState.save_checkpoint(state, folder / f"{name}_after", include_optimizer_state=True)


def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
    return member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)


def main(archive: str) -> None:
    warnings.simplefilter("ignore")
    with tarfile.open(archive, "w:xz") as output:
        for name, recipe in RECIPES.items():
            print(name, flush=True)
            with tempfile.TemporaryDirectory() as folder:
                record(recipe, Path(folder))
                if name == next(iter(RECIPES)):
                    record_optimizers(Path(folder))
                for file in sorted(Path(folder).iterdir()):
                    output.add(file, f"{name}/{file.name}", filter=anonymous)


if __name__ == "__main__":
    main(*sys.argv[1:])
