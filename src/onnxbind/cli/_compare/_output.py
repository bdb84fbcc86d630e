"""What `onnxbind compare` prints."""

import math
from collections.abc import Iterator, Sequence

import click

from onnxbind._util import and_more, listed, printable
from onnxbind.conformance import Cause, Comparison, Layer, OutputDifference

_BAR = 30
_MOST_OUTPUTS = 6
_MOST_LAYERS = 24
_LONGEST_NAME = 64
_COLOURS = {"same": "green", "rounding": "green", "different": "red"}
_ORDER = {"different": 0, "rounding": 1, "same": 2}


def show(result: Comparison, *, is_located: bool) -> None:
    for line in _lines(result, is_located):
        click.echo(printable(line))
    click.echo(click.style(f"Verdict: {result.verdict}", fg=_COLOURS[result.verdict], bold=True))


def _lines(result: Comparison, is_located: bool) -> Iterator[str]:
    yield f"A  {result.a}"
    yield f"B  {result.b}"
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
    for note in result.notes:
        yield f"Note: {note}"
    if result.cause is not None:
        yield from _cause_lines(result.cause)
    elif result.verdict == "different" and not is_located:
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
