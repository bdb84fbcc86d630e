"""Write docs/operators.md from runs of ONNX's node cases through the training session.

    python tools/docs/operator_table.py                    run them on onnxruntime and on the reference
    python tools/docs/operator_table.py ORT.json REF.json  use the reports of earlier runs

An operator is judged by the cases that consist of it alone, without the expanded ones.
"""

import subprocess
import sys
import tempfile
import textwrap
from collections import Counter, defaultdict
from pathlib import Path

from onnx import defs

from onnxbind.autodiff._graph._registry import CONSTANT_ALMOST_EVERYWHERE, EXPANSIONS, RULES
from onnxbind.conformance import CaseResult, Outcome, Report
from onnxbind.conformance._gradients._check import WRONG_GRADIENT

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
BACKENDS = ("onnxruntime", "reference")
WRONG = "wrong gradient"
SOURCES = {
    "rule": "By a rule of their own",
    "definition": "Through their definition as a function in ONNX",
    "expansion": "Through an expansion into other operators",
    "zero": "With a gradient of zero, as they are constant almost everywhere",
}

INTRODUCTION = """\
# Differentiable operators

**{passing} of the {marked} operators** that ONNX's schemas mark as differentiable pass the
[gradient check](autodiff.md#the-gradient-check) on their node cases: {native} on onnxruntime, and
{borrowed} on the reference evaluator because onnxruntime lacks the forward operator.
Not counted: {missing}.

`python tools/docs/operator_table.py` writes this page from `onnxbind test --suite node --session training`,
here with onnx {onnx} and onnxruntime {onnxruntime}. All node cases, the expanded ones included:

{totals}

A *wrong output* comes from the forward pass, and a *wrong gradient* contradicts finite differences.
A case is *skipped* if it has nothing to differentiate, such as integers or floats of under 16 bits.

An operator is judged by the cases that consist of it alone. It passes if one of them does, and none has a
wrong gradient. [`onnxruntime-training.toml`](../known-failures/onnxruntime-training.toml) gives the cause of
each failure on onnxruntime.
"""


def run(backend: str, folder: str) -> Path:
    path = Path(folder, f"{backend}.json")
    options = ["--suite", "node", "--session", "training", "--backend", backend, "--json", str(path)]
    subprocess.run([sys.executable, "-m", "onnxbind", "test", *options], check=False)
    return path


def word(case: CaseResult) -> str:
    if case.outcome is Outcome.WRONG:
        return WRONG if WRONG_GRADIENT in case.detail else "wrong output"
    return "error" if case.outcome.is_failure else case.outcome.value


def by_operator(report: Report) -> dict[str, Counter[str]]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for case in report.cases:
        if len(case.operators) == 1 and "_expanded" not in case.name:
            counts[case.operators[0]][word(case)] += 1
    return counts


def passes(counts: Counter[str]) -> bool:
    return counts["passed"] > 0 and not counts[WRONG]


def source(schema: defs.OpSchema) -> str:
    for text, keys in (("rule", RULES), ("expansion", EXPANSIONS)):
        if (schema.domain, schema.name) in keys:
            return text
    if schema.name in CONSTANT_ALMOST_EVERYWHERE:
        return "zero"
    if schema.domain == "ai.onnx.preview.training":
        return "expansion"
    return "definition" if schema.has_function or schema.has_context_dependent_function else "none"


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def page(reports: list[Report]) -> str:
    native, reference = counts = [by_operator(report) for report in reports]
    schemas = {f"{s.domain}.{s.name}".lstrip("."): s for s in defs.get_all_schemas() if not s.deprecated}
    differentiable = defs.OpSchema.DifferentiationCategory.Differentiable
    marked = sorted(
        name
        for name, schema in schemas.items()
        if any(formal.differentiation_category == differentiable for formal in schema.inputs)
    )
    on_native = [name for name in marked if passes(native[name])]
    lacked = [
        name
        for name in marked
        if native[name]["unsupported"] and set(+native[name]) <= {"unsupported", "skipped"}
    ]
    borrowed = [name for name in lacked if passes(reference[name])]
    reasons = {(): " (it has no case)", ("skipped",): " (no case of it has floats)"}
    missing = [
        name + reasons.get(tuple(+native[name]), "") for name in marked if name not in on_native + borrowed
    ]
    passing = sorted(name for name in schemas if any(passes(each[name]) for each in counts))
    unruled = sorted(
        name
        for name in schemas
        if any(c.operators == (name,) and "no gradient rule" in c.detail for c in reports[0].cases)
    )

    words = ["passed", "wrong output", WRONG, "unsupported", "error", "skipped"]
    totals = [Counter(map(word, report.cases)) for report in reports]
    introduction = INTRODUCTION.format(
        passing=len(on_native + borrowed),
        marked=len(marked),
        native=len(on_native),
        borrowed=f"{len(borrowed)} ({', '.join(borrowed)})",
        missing=", ".join(missing) or "none",
        onnx=reports[0].versions["onnx"],
        onnxruntime=reports[0].backend_version,
        totals=table(
            ["Backend", *words],
            [
                [name, *(str(total[text]) for text in words)]
                for name, total in zip(BACKENDS, totals, strict=True)
            ],
        ),
    )
    by_source = defaultdict(list)
    for name in passing:
        by_source[source(schemas[name])].append(name)
    paragraphs = [f"**{title}:** {', '.join(by_source[key])}." for key, title in SOURCES.items()]
    sections = {
        "Operators that pass": "\n\n".join(textwrap.fill(text, 120) for text in paragraphs),
        "Without a rule": f"Of the operators with a case that takes and gives floats: {', '.join(unruled)}.",
    }
    return introduction + "".join(f"\n## {title}\n\n{text}\n" for title, text in sections.items())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        paths = sys.argv[1:] or [run(backend, scratch) for backend in BACKENDS]
        PAGE.write_text(page([Report.load(path) for path in paths]), encoding="utf-8")
