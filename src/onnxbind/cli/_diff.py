"""`onnxbind diff`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from onnxbind.typeinfo import Change


@click.command("diff", short_help="Report the changes between two signatures.")
@click.argument("old", type=click.Path(path_type=Path))
@click.argument("new", type=click.Path(path_type=Path))
@click.option(
    "--ignore", multiple=True, metavar="RULE", help="Leave out the changes of this rule; repeatable."
)
@click.option("--json", "as_json", is_flag=True, help="Print the changes as JSON.")
@click.pass_context
def command(ctx: click.Context, old: Path, new: Path, ignore: tuple[str, ...], as_json: bool) -> None:
    """Report how the signature of NEW differs from that of OLD. Exits with 1 if a caller would break.

    Each is a model, or a signature that `onnxbind inspect --json` wrote. Inputs may only widen, and outputs
    only narrow. Constraints, opsets and metadata are compared too. Each change ends with the id of its rule.

    \b
    Example:
      onnxbind diff signature.json model.onnx --ignore outputs-reordered
    """
    import attrs

    from onnxbind._util import suggestion
    from onnxbind.typeinfo import RULES, read_signature

    ignored = [rule.strip() for given in ignore for rule in given.split(",")]
    for rule in ignored:
        if rule not in RULES:
            hint = suggestion(rule, RULES) or f"the rules are {', '.join(RULES)}."
            raise click.BadParameter(f"{rule!r} is not a rule; {hint}", ctx, param_hint="--ignore")
    found = read_signature(old).diff(read_signature(new))
    changes = [change for change in found if change.rule not in ignored]
    breaking = sum(change.breaking for change in changes)

    if as_json:
        entries = [attrs.asdict(change) for change in changes]
        click.echo(json.dumps({"format": 1, "breaking": bool(breaking), "changes": entries}, indent=2))
    else:
        print_changes(changes, ignored=len(found) - len(changes))
    if breaking:
        ctx.exit(1)


def print_changes(changes: "list[Change]", ignored: int = 0) -> None:
    for change in changes:
        label = click.style("breaking  ", fg="red") if change.breaking else "compatible"
        click.echo(f"{label}  {change}")
    breaking = sum(change.breaking for change in changes)
    counts = {"breaking": breaking, "compatible": len(changes) - breaking, "ignored": ignored}
    click.echo(", ".join(f"{count} {kind}" for kind, count in counts.items() if count) or "no changes")
