"""LoRA on SmolLM2-135M, beside transformers with peft in float32.

    python -m tools.bench.lora FLOAT32_FOLDER INT4_FOLDER

The folders are those that onnxruntime-genai's builder writes; without them, they are built.

Method. Rank 8 on the four attention projections, AdamW, one sequence a step, and two threads. Each contender
has a process of its own; they take turns, and each one's best step counts. Both start from the same adapters.
Memory is the peak resident size of the whole process, with the pages of mapped files.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tools.bench.processes import peak_megabytes, race, serve, session_step, torch_step
from tools.bench.timing import print_header, print_row, print_speed

MODULE, REPOSITORY = "tools.bench.lora", "HuggingFaceTB/SmolLM2-135M-Instruct"
THREADS, RATE = 2, 1e-4
# The base, the tokens, recompute, the steps, the speed-up wanted, and the share of peft's memory.
RUNS = [
    ("float32", 128, False, 20, 1.25, 0.8),
    ("int4", 128, False, 6, 1, 0.5),
    ("int4", 1024, True, 2, 1 / 1.3, 0.35),
]


def tokens(count: str) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 49152, (1, int(count)))


def ours(folder: str, count: str) -> None:
    batch = {"input_ids": tokens(count), "labels": tokens(count)}
    serve(session_step(Path(folder), batch, THREADS))


def theirs(folder: str, count: str) -> None:
    import peft
    import torch
    import transformers

    torch.set_num_threads(THREADS)
    transformers.logging.disable_progress_bar()
    base = transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(base, Path(folder, "adapter"), is_trainable=True)
    ids = torch.from_numpy(tokens(count))
    serve(torch_step(model, lambda: model(ids, labels=ids, use_cache=False).loss, RATE))


def generate(model: str, folder: str, recompute: str) -> None:
    from onnxbind.training import AdamW, LoRA, generate_artifacts

    lora, optimizer = LoRA(8, alpha=16, targets=["*.self_attn.*"]), AdamW(learning_rate=RATE, mode=0)
    generate_artifacts(
        model, folder, loss="causal_lm", lora=lora, optimizer=optimizer, recompute=recompute == "True"
    )
    print(peak_megabytes())


def export(folder: str) -> None:
    from onnxbind.training import TrainingSession

    session = TrainingSession.from_directory(folder, threads=1)
    session.save_adapter(Path(folder, "adapter"))
    session.export_for_inference(Path(folder, "trained.onnx"))
    print(peak_megabytes())


def interpreter() -> None:
    import onnxruntime  # noqa: F401

    from onnxbind.training import TrainingSession, generate_artifacts  # noqa: F401

    print(peak_megabytes())


def peak_of(*words: object) -> float:
    return float(subprocess.check_output([sys.executable, "-m", MODULE, *map(str, words)]))


def main(folders: dict[str, Path]) -> None:
    print_header()
    floor = peak_of("interpreter")
    for base, count, recompute, steps, speedup, share in RUNS:
        work = f"{base}, {count} tokens{', recompute' * recompute}"
        with tempfile.TemporaryDirectory() as folder:
            size = sum(path.stat().st_size for path in folders[base].glob("model.onnx*")) / 1e6
            peaks = {"generating": peak_of("generate", folders[base] / "model.onnx", folder, recompute)}
            peaks["exporting"] = peak_of("export", folder)
            found = race(
                MODULE,
                {"onnxbind": ["ours", folder, count], "peft": ["theirs", folder, count]},
                steps,
                THREADS,
            )
        print_speed(f"{work}: step", {name: each["seconds"] for name, each in found.items()}, speedup)
        own, peer = (found[name]["peak"] for name in ("onnxbind", "peft"))
        row = f"{own:.0f} MB", f"{peer:.0f} MB (peft)", f"{own / peer:.2f}x", f"{share}x", own <= share * peer
        print_row(f"{work}: memory", *row)
        if base == "float32":
            gap = np.abs(np.subtract(found["onnxbind"]["losses"], found["peft"]["losses"])).max()
            print_row(f"{work}: {steps} losses", "", "peft", f"at most {gap:.1e} apart", "1e-3", gap < 1e-3)
        for name, peak in () if recompute else peaks.items():
            ratio = (peak - floor) / size
            row = (
                f"{peak:.0f} MB",
                f"{size:.0f} MB (the file)",
                f"{ratio:.2f}x and {floor:.0f} MB",
                "1.5x",
                ratio < 1.5,
            )
            print_row(f"{base}: {name}", *row)


if __name__ == "__main__":
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    roles = {role.__name__: role for role in (ours, theirs, generate, export, interpreter)}
    if sys.argv[1:] and sys.argv[1] in roles:
        roles[sys.argv[1]](*sys.argv[2:])
    else:
        from tests.real_models import smollm

        main(
            dict(
                zip(
                    ("float32", "int4"), map(Path, sys.argv[1:] or map(smollm, ("fp32", "int4"))), strict=True
                )
            )
        )
