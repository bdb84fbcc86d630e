"""`onnxbind compare`."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from onnxbind._util import and_more, listed, printable
from onnxbind.cli._shared_options import dim_option, encoding_option, finite_amount

if TYPE_CHECKING:
    from onnxbind.conformance import Cause, Comparison, Layer, OutputDifference

_PATH = click.Path(path_type=Path)
_LEVEL = click.Choice(["disable", "basic", "extended", "all"])

_BAR = 30
_MOST_OUTPUTS = 6
_MOST_LAYERS = 24
_LONGEST_NAME = 64
_COLOURS = {"same": "green", "rounding": "green", "undecided": "yellow", "different": "red"}
_ORDER = {"different": 0, "undecided": 1, "rounding": 2, "same": 3}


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
    help="Any file that `onnxbind run` takes. Without it, inputs are made up.",
)
@encoding_option
@dim_option("dims", "A dimension of the made-up calls.")
@click.option("--samples", type=click.IntRange(min=1), help="Made-up calls. [default: 8 or more]")
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True, help="Seed of those calls.")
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

    The verdict is `same` or `rounding` (exit status 0), or `different` or `undecided` (1).

    \b
    Examples:
      onnxbind compare model.onnx --backend openvino --locate
      onnxbind compare model_fp16.onnx model.onnx --inputs call.json
    """
    from onnxbind.conformance import compare_models

    started = time.monotonic()

    def progress(step: str) -> None:
        click.echo(f"[{time.monotonic() - started:5.1f} s] {printable(step)}", err=True)

    result = compare_models(timeout=timeout or None, progress=progress, **options)
    if as_json:
        click.echo(json.dumps(result.to_json(), indent=2, allow_nan=False))
    else:
        _show(result, is_located=options["locate"] or options["save"] is not None)
    ctx.exit(0 if result.verdict in ("same", "rounding") else 1)


def _show(result: Comparison, *, is_located: bool) -> None:
    for line in _lines(result, is_located):
        click.echo(printable(line))
    click.echo(click.style(f"Verdict: {result.verdict}", fg=_COLOURS[result.verdict], bold=True))


def _lines(result: Comparison, is_located: bool) -> Iterator[str]:
    yield f"A  {result.a}"
    yield f"B  {result.b}"
    if result.made_up:
        yield f"The inputs were made up, in {result.made_up} call{'s' * (result.made_up > 1)}."
    worst_first = sorted(result.outputs, key=lambda output: _ORDER[output.verdict])
    for output in worst_first[:_MOST_OUTPUTS]:
        yield ""
        yield from _output_lines(output)
    if len(worst_first) > _MOST_OUTPUTS:
        verdicts = " or ".join(dict.fromkeys(output.verdict for output in worst_first[_MOST_OUTPUTS:]))
        yield and_more(len(worst_first) - _MOST_OUTPUTS, "{}") + f" outputs ({verdicts}); --json has all"
    if result.layers:
        yield ""
        yield from _layer_lines(result.layers)
    yield ""
    if result.failure:
        yield result.failure
    for loss in result.boundary:
        yield f"From B to A: {loss}"
    for doubt in result.doubts:
        yield f"Could not tell: {doubt}"
    for note in result.notes:
        yield f"Note: {note}"
    if result.cause is not None:
        yield from _cause_lines(result.cause)
    elif not is_located and (result.failure or any(each.verdict == "different" for each in result.outputs)):
        yield "--locate finds the first node at fault."
    if result.saved is not None:
        yield f"Saved a test case in {result.saved}"


def _output_lines(output: OutputDifference) -> Iterator[str]:
    yield f"{output.name}: {output.verdict}"
    if output.problem:
        yield f"  {output.problem}"
    if output.verdict == "same" or not output.max_abs:
        return
    yield f"  largest error   {output.max_abs:.3g} absolute, {_figure(output.max_rel)} relative"
    ranks = ", ".join(f"{error:.3g} at {rank}%" for rank, error in output.percentiles.items())
    yield f"  percentiles     {ranks}"
    yield f"  cosine          {_figure(output.cosine, '.8f')}"
    if output.top_class is not None:
        yield f"  same top class  {output.top_class:.1%} of rows"
    yield f"  judged with     rtol {output.rtol:.2g}, atol {output.atol:.2g}"
    if output.passing_tolerance is not None:
        yield f"  passes with     --rtol {output.passing_tolerance:g} --atol {output.passing_tolerance:g}"
    for bound, count in output.histogram:
        label = f"up to {bound:.0e}" if bound else "equal"
        yield f"    {label:>11}  {_bar(count / output.elements):<{_BAR}} {count}"


def _layer_lines(layers: Sequence[Layer]) -> Iterator[str]:
    shown = _spread(layers)
    largest = max(layer.error or 0.0 for layer in layers)
    yield f"Error by layer, as a share of B's value ({len(shown)} of {len(layers)} matched values)"
    yield f"  {'so far':>8}  {'its own':>8}  {'':<10}  node"
    for layer in shown:
        bar = _bar((layer.error or 0.0) / (largest or 1.0), 10)
        name = layer.node if len(layer.node) <= _LONGEST_NAME else f"...{layer.node[3 - _LONGEST_NAME :]}"
        errors = f"{_figure(layer.error, '.1e'):>8}  {_figure(layer.own_error, '.1e'):>8}"
        yield f"  {errors}  {bar:<10}  {name} ({layer.op_type})"


def _spread(layers: Sequence[Layer]) -> list[Layer]:
    """From each stretch of the model the step that adds most error, and the last step."""
    stretch = math.ceil(len(layers) / _MOST_LAYERS)
    shown = []
    for start in range(0, len(layers), stretch):
        shown.append(max(layers[start : start + stretch], key=_added_error))
    if shown[-1] is not layers[-1]:
        shown.append(layers[-1])
    return shown


def _added_error(layer: Layer) -> float:
    return math.inf if layer.own_error is None else layer.own_error


def _cause_lines(cause: Cause) -> Iterator[str]:
    yield f"Cause: {cause.op_type} node {cause.node!r} of {cause.side.upper()}, value {cause.value!r}"
    yield f"  {cause.detail[:1].upper()}{cause.detail[1:]}"
    if len(cause.nodes) > 1:
        yield f"  It shows in {len(cause.nodes)} nodes: {listed(cause.nodes)}"


def _figure(number: float | None, form: str = ".3g") -> str:
    return "-" if number is None else format(number, form)


def _bar(share: float, width: int = _BAR) -> str:
    return "#" * math.ceil(share * width) if math.isfinite(share) else ""
