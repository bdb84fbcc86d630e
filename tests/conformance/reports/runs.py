"""Small reports for the tests of their formats."""

from onnxbind.conformance import CaseResult, Outcome, Report

MARKUP = "</script></pre><img src=x onerror=\"document.title='ran'\"> ]]> &amp; \x1b[31m\0\ud800"


def case(name, outcome="passed", **fields):
    return CaseResult(name, Outcome(outcome), **fields)


def report(*cases, backend="alpha", version="1.0", **fields):
    return Report(backend, version, cases, **fields)


def varied(backend="alpha"):
    node = {"suite": "node", "opset": 13, "element_types": ("float",)}
    return report(
        case("test_abs", operators=("Abs",), seconds=0.25, **node),
        case("test_add", operators=("Add",), surprise="was wrong once", **node),
        case(
            "test_add_bcast",
            "wrong",
            detail="output 'sum': 3 of 60 elements differ\nworst at [0, 1]",
            repeat="onnxbind test -k test_add_bcast",
            operators=("Add",),
            **node,
        ),
        case("test_add_int4", "unsupported", detail="no kernel", operators=("Add",), suite="node", opset=21),
        case("test_dft", "wrong", detail="noise", known="precision", operators=("DFT",), **node),
        *(
            case(f"test_{outcome}", outcome)
            for outcome in ("error", "crashed", "timeout", "invalid", "skipped")
        ),
        backend=backend,
        versions={"onnx": "1.24.0"},
    )


def hostile():
    text = dict.fromkeys(("detail", "suite", "location", "repeat", "known", "surprise"), MARKUP)
    only = case(MARKUP, "wrong", operators=(MARKUP,), element_types=(MARKUP,), **text)
    return report(only, backend=MARKUP, version=MARKUP, versions={MARKUP: MARKUP}, stale=(MARKUP,))
