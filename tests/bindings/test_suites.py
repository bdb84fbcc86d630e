"""The containers suite and real exports, through generated code in Node.js and in C++."""

from collections import Counter

import pytest

from onnxbind import Session
from onnxbind.conformance._suites.containers import container_cases
from onnxbind.testdata_loader import discover
from onnxbind.typeinfo import ElementType, SparseTensorInfo, read_signature
from onnxbind.values import innermost, sample
from tests.bindings.programs import Job, in_cpp, in_typescript, outcome
from tests.graphs.containers.test_suites import passes_on_onnxruntime, types_of
from tests.paths import EXPORTED_MODELS, PIPELINES

pytestmark = pytest.mark.slow
RUNTIMES = ("onnxruntime-node", "onnxruntime-web")


@pytest.fixture(scope="module")
def cases():
    return {case.name: case for case in [*container_cases(), *discover(EXPORTED_MODELS)]}


@pytest.fixture(scope="module")
def pipelines():
    """Each model, some calls, and what a session gives for them."""
    found = {}
    for path in sorted(PIPELINES.glob("*.onnx")):
        calls = [sample(read_signature(path), seed=seed) for seed in range(3)]
        session = Session(path, dims="ignore")
        found[path.name] = Job(path, calls), [session.run(call) for call in calls]
    return found


def jobs_of(cases, pipelines):
    jobs = {name: Job(case.model, [each.inputs for each in case.data_sets]) for name, case in cases.items()}
    return jobs | {name: job for name, (job, _) in pipelines.items()}


def outcomes(results, cases, pipelines):
    """The first outcome of each model that is not a pass."""
    expected = {
        name: ([each.outputs for each in case.data_sets], case.signature, case.rtol, case.atol)
        for name, case in cases.items()
    }
    expected |= {
        name: (outputs, read_signature(job.model), 1e-5, 1e-6) for name, (job, outputs) in pipelines.items()
    }
    found = {}
    for name, (outputs, *judging) in expected.items():
        steps = [outcome(*pair, *judging) for pair in zip(results[name], outputs, strict=False)]
        found[name] = next((step for step in steps if step != "passed"), "passed")
        assert found[name] != "passed" or len(steps) == len(outputs)
    return found


def summary(found):
    return Counter(
        text.partition(":")[0] for name, text in found.items() if name.startswith("test_containers")
    )


def test_cpp_passes_all_that_onnxruntime_passes_under_the_sanitisers(cases, pipelines, tmp_path):
    found = outcomes(in_cpp(jobs_of(cases, pipelines), tmp_path), cases, pipelines)
    required = [name for name in found if name in pipelines or passes_on_onnxruntime(cases[name])]
    assert {name: found[name] for name in required if found[name] != "passed"} == {}
    assert [text for text in found.values() if text.startswith("wrong")] == []
    assert summary(found)["passed"] >= 362


def javascript_carries(case):
    tensors = [innermost(info) for info in types_of(case.signature)]
    is_exotic = any(each.element_type > ElementType.UINT64 for each in tensors)
    return not is_exotic and not any(isinstance(each, SparseTensorInfo) for each in tensors)


def test_typescript_passes_all_that_onnxruntime_passes_in_its_types(cases, pipelines, tmp_path):
    results = in_typescript(jobs_of(cases, pipelines), tmp_path, RUNTIMES)
    carried = [name for name, case in cases.items() if javascript_carries(case)]
    required = [*pipelines, *(name for name in carried if passes_on_onnxruntime(cases[name]))]
    for runtime in RUNTIMES:
        found = outcomes(results[runtime], cases, pipelines)
        missed = {name: found[name] for name in required if found[name] != "passed"}
        # Both packages would cut the text short, so the binding refuses it.
        assert "without a NUL" in missed.pop("test_containers_string_with_nul")
        assert missed == {}
        assert [text for text in found.values() if text.startswith("wrong")] == []
        assert all(found[name].startswith("bind: the ") for name in cases.keys() - carried)
        assert summary(found)["passed"] >= 295
