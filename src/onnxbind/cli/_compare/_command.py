"""The options of `onnxbind compare`."""

import json
import time
from pathlib import Path
from typing import Any

import click

from onnxbind._util import printable
from onnxbind.cli._shared_options import dim_option, encoding_option, finite_amount

_PATH = click.Path(path_type=Path)
_LEVEL = click.Choice(["disable", "basic", "extended", "all"])


@click.command("compare", short_help="Say whether two models or runtimes agree, and if not, where.")
@click.argument("a", type=_PATH)
@click.argument("b", type=_PATH, required=False)
@click.option("--backend", metavar="BACKEND", help="The backend of A. [default: onnxruntime]")
@click.option("--against", metavar="BACKEND", help="The trusted backend, for B or for A again.")
@click.option("--provider", "providers", multiple=True, metavar="NAME[:K=V,...]", help="A provider of A.")
@click.option(
    "--against-provider", "against_providers", multiple=True, metavar="NAME", help="A provider of B."
)
@click.option("--optimization", type=_LEVEL, help="The graph optimisation of A.")
@click.option("--against-optimization", type=_LEVEL, help="The graph optimisation of B.")
@click.option(
    "--inputs",
    type=click.Path(path_type=Path, allow_dash=True),
    metavar="FILE",
    help="Any file that `onnxbind run` takes. Without it, inputs are sampled.",
)
@encoding_option
@dim_option("dims", "A dimension of the samples.")
@click.option("--samples", type=click.IntRange(min=1), default=3, show_default=True, help="Sampled calls.")
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True, help="Seed of the samples.")
@click.option("--rtol", type=float, callback=finite_amount, help="Your own relative tolerance.")
@click.option("--atol", type=float, callback=finite_amount, help="Your own absolute tolerance.")
@click.option("--locate", is_flag=True, help="Find the first node at fault.")
@click.option("--save", type=_PATH, metavar="DIR", help="Locate, and write the smallest case that shows it.")
@click.option(
    "--timeout",
    type=float,
    default=300,
    callback=finite_amount,
    metavar="SECONDS",
    help="For each load and each call; 0 is none. [default: 300]",
)
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@click.pass_context
def command(ctx: click.Context, /, as_json: bool, timeout: float, **options: Any) -> None:
    """Run model A and model B, or A on two backends, on the same inputs. A is tested and B is trusted.

    The verdict is `same` or `rounding` (exit status 0), or `different` (1).

    \b
    Examples:
      onnxbind compare model.onnx --backend openvino --locate
      onnxbind compare model_fp16.onnx model.onnx --inputs call.json
    """
    from onnxbind.cli._compare._output import show
    from onnxbind.conformance import compare_models

    started = time.monotonic()

    def progress(step: str) -> None:
        click.echo(f"[{time.monotonic() - started:5.1f} s] {printable(step)}", err=True)

    result = compare_models(timeout=timeout or None, progress=progress, **options)
    if as_json:
        click.echo(json.dumps(result.to_json(), indent=2, allow_nan=False))
    else:
        show(result, is_located=options["locate"] or options["save"] is not None)
    ctx.exit(1 if result.verdict == "different" else 0)
