"""A script for onnxruntime-training's API, which runs on either package: only the imports differ.

python old_api_script.py onnxruntime|onnxbind RUN_FOLDER OUTPUT_FOLDER [CHECKPOINT]
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import OrtValue


def main(package, run, output, checkpoint=None):
    if package == "onnxbind":
        from onnxbind import compat as artifacts
        from onnxbind.compat import CheckpointState, Module, Optimizer
    else:
        from onnxruntime.training import artifacts
        from onnxruntime.training.api import CheckpointState, Module, Optimizer

    run, output = Path(run), Path(output)
    output.mkdir()
    recipe, golden = json.loads((run / "recipe.json").read_text()), np.load(run / "golden.npz")
    batch = [golden[f"input/0/{name}"] for name in recipe["input_names"]]
    artifacts.generate_artifacts(
        onnx.load(run / "model.onnx"),
        recipe["requires_grad"],
        recipe["frozen"],
        artifacts.LossType[recipe["loss"]],
        artifacts.OptimType[recipe["optimizer"]],
        output,
        prefix="my_",
        additional_output_names=recipe["forward_outputs"],
        nominal_checkpoint=True,
    )
    state = CheckpointState.load_checkpoint(checkpoint or output / "my_checkpoint")
    seen = {"files": sorted(path.name for path in output.iterdir())}
    seen["grad before"] = [parameter.grad is None for _, parameter in state.parameters]
    module = Module(output / "my_training_model.onnx", state, output / "my_eval_model.onnx", device="cpu")
    optimizer = Optimizer(output / "my_optimizer_model.onnx", module)
    seen["first rate"] = optimizer.get_learning_rate()
    optimizer.set_learning_rate(0.02)
    first = recipe["requires_grad"][0]
    state.parameters[first].data[...] *= 0.5
    for step in range(3):
        seen[f"loss {step}"], seen[f"output {step}"] = (value.copy() for value in module.train()(*batch))
        state.parameters[first].grad[...] *= 2
        optimizer.step()
        module.lazy_reset_grad()
    seen["eval"] = module.eval()(*map(OrtValue.ortvalue_from_numpy, batch))[0].numpy().copy()
    seen["names"] = [
        *module.input_names(),
        *module.output_names()[1:],
        *map(repr, dict(iter(state.parameters)).values()),
    ]
    seen["sizes"] = [module.get_parameters_size(), module.get_parameters_size(False), len(state.parameters)]
    seen["buffer"] = module.get_contiguous_parameters().numpy().copy()
    state.properties["epoch"], state.properties["score"] = 4, 0.1
    seen["properties"] = repr(list(state.properties))
    CheckpointState.save_checkpoint(state, output / "saved", include_optimizer_state=True)
    if not Path(f"{checkpoint}.data").exists():  # 1.19.2 fails to export after reading external data.
        module.export_model_for_inferencing(output / "exported.onnx", recipe["forward_outputs"])

    nominal = CheckpointState.load_checkpoint(output / "my_nominal_checkpoint")
    twin = Module(output / "my_training_model.onnx", nominal, output / "my_eval_model.onnx")
    twin.copy_buffer_to_parameters(module.get_contiguous_parameters(), trainable_only=False)
    seen["twin"] = twin.eval()(*batch)[0]
    np.savez(output / "seen.npz", **seen)


if __name__ == "__main__":
    main(*sys.argv[1:])
