"""`onnxbind edit`: its options, what it writes and prints, and external data."""

import tempfile

import numpy as np
import onnx
import onnxruntime
import pytest

from onnxbind import Signature
from onnxbind.editing import _store, edit
from onnxbind.workers import WorkerSession
from tests.editing.models import IRIS, bare, types
from tests.sessions.models import AFFINE, model
from tests.training.models import model_of, normal

WEIGHTS = normal(40, 30)
X = normal(2, 40)


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def edit_command(graph, *options):
        onnx.save(model(graph), "m.onnx")
        return cli("edit", "m.onnx", "-o", "out.onnx", *options)

    return edit_command


@pytest.fixture
def with_external_data(tmp_path):
    layer = model_of("(float[1,40] x) => (float[1,30] y) { y = MatMul(x, w) }", w=WEIGHTS)
    onnx.save(layer, tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    return tmp_path / "m.onnx"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--dim", "n=4"], {"x": "float[4,3]", "y": "float[4,3]"}),
        (["--dim", "n=?"], {"x": "float[?,3]", "y": "float[?,3]"}),
        (["--type", "x=double[n,3]"], {"x": "double[n,3]", "y": "float[n,3]"}),
        (["--output", "scaled", "--rename", "x=z"], {"z": "float[n,3]", "scaled": "float[n,3]"}),
    ],
)
def test_the_options_change_the_signature(run, options, expected):
    result = run(AFFINE, *options)
    assert result.exit_code == 0
    assert result.stdout.startswith("wrote out.onnx\n")
    assert types("out.onnx") == expected


def test_the_options_state_constraints(run):
    run(AFFINE, "--range", "x=:9.5", "--range", "n=1:", "--columns", 'x=a,"b,c",d', "--labels", "y=7,8,9")
    constraints = Signature.from_model("out.onnx").constraints
    assert constraints.ranges == {"x": (None, 9.5), "n": (1, None)}
    assert constraints.columns == {"x": ("a", "b,c", "d")}
    assert constraints.labels == {"y": (7, 8, 9)}


def test_inputs_are_read_in_the_given_encoding(run, tmp_path):
    graph = 'g(string[n] "città") => (float[n] y) { y = Cast<to=1>("città") }'
    (tmp_path / "call.csv").write_bytes("città\n1.5\n".encode("cp1252"))
    options = ["--rename", "y=z", "--inputs", "call.csv"]
    assert run(graph, *options).exit_code == 2
    assert run(graph, *options, "--encoding", "cp1252").exit_code == 0


def test_no_zipmap_gives_a_matrix(cli, tmp_path):
    cli("edit", IRIS, "-o", tmp_path / "out.onnx", "--no-zipmap")
    assert types(tmp_path / "out.onnx")["output_probability"] == "float[?,3]"


@pytest.mark.parametrize(
    "options", [[], ["--range", "x=low"], ["--rename", "z=a"], ["--columns", "x=a\nb,c"]]
)
def test_an_unusable_call_exits_with_2_and_writes_nothing(run, tmp_path, options):
    assert run(AFFINE, *options).exit_code == 2
    assert not (tmp_path / "out.onnx").exists()


def test_an_edit_that_fails_exits_with_1_and_writes_nothing(run, tmp_path):
    graph = "g(float[2] x) => (float[2] y) <float[2] w = {1, 2}> { [join] y = Add(x, w) }"
    result = run(graph, "--dim", "x[0]=n")
    assert result.exit_code == 1
    assert "the Add node 'join' fails" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]
    assert run(graph, "--dim", "x[0]=n", "--no-verify").exit_code == 0


def test_the_command_copies_external_data_and_prints_the_differences(cli, with_external_data, real_workers):
    folder = with_external_data.parent
    (folder / "new").mkdir()
    options = ["--dim", "x[0]=batch", "--rename", "y=scores", "--range", "x=-9:9.5"]
    result = cli("edit", with_external_data, "-o", folder / "new" / "m.onnx", *options)
    assert "input-size-freed" in result.stdout
    assert "output-renamed" in result.stdout
    assert "range-narrowed" in result.stdout
    assert (folder / "new" / "m.onnx").stat().st_size < WEIGHTS.nbytes
    (folder / "m.data").unlink()
    (scores,) = onnxruntime.InferenceSession(folder / "new" / "m.onnx").run(None, {"x": X})
    np.testing.assert_allclose(scores, X @ WEIGHTS, atol=1e-4)


@pytest.mark.parametrize("name", ["m.onnx", "m.data"])
def test_the_command_does_not_overwrite_its_input(cli, with_external_data, name):
    target = with_external_data.parent / name
    before = target.read_bytes()
    assert cli("edit", with_external_data, "-o", target, "--rename", "y=z").exit_code == 2
    assert target.read_bytes() == before


def test_the_function_gives_a_model_with_its_weights_inside(with_external_data):
    result = edit(with_external_data, dims={"x[0]": "batch"})
    (with_external_data.parent / "m.data").unlink()
    np.testing.assert_allclose(bare(result, {"x": X})["y"], X @ WEIGHTS, atol=1e-4)


@pytest.mark.parametrize(
    "options", [["--range", "x=0:2"], ["--output", "x"]], ids=["with weights", "without"]
)
def test_the_data_file_that_the_input_needs_is_not_removed(cli, with_external_data, options):
    served = with_external_data.with_name("served.onnx")
    backup = with_external_data.with_name("backup.onnx")
    cli("edit", with_external_data, "-o", served, "--range", "x=0:1")
    backup.write_bytes(served.read_bytes())
    assert cli("edit", backup, "-o", served, *options).exit_code == 0
    np.testing.assert_allclose(bare(onnx.load(backup), {"x": X[:1]})["y"], X[:1] @ WEIGHTS, atol=1e-4)


def test_the_data_file_of_a_replaced_result_is_removed(cli, with_external_data):
    for _ in range(2):
        cli("edit", with_external_data, "-o", with_external_data.with_name("served.onnx"), "--range", "x=0:1")
    assert len(list(with_external_data.parent.glob("served.onnx.*.data"))) == 1


def test_a_node_that_now_runs_row_by_row_is_noted(run):
    graph = "g(float[1,3] x) => (float[1,3] y) { [top] m = ReduceMax(x) y = Div(x, m) }"
    assert (
        "note: a Scan runs the ReduceMax node 'top' once for each row" in run(graph, "--dim", "x[0]=n").stdout
    )


@pytest.fixture
def large_file(tmp_path, monkeypatch):
    """A model that is one file, with weights too large to copy about."""
    monkeypatch.setattr(_store, "_MOST_BYTES_COPIED", WEIGHTS.nbytes)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    (tmp_path / "scratch").mkdir()
    graph = "(float[1,40] x) => (float[1,30] y) { a = MatMul(x, v) b = MatMul(x, w) y = Sub(a, b) }"
    onnx.save(model_of(graph, v=3 * WEIGHTS, w=WEIGHTS), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def test_a_large_file_stays_one_file_and_leaves_nothing_behind(cli, large_file):
    out = large_file.with_name("out.onnx")
    assert (
        cli("edit", large_file, "-o", out, "--dim", "x[0]=batch", "--rename", "y=w", "--mend").exit_code == 0
    )
    np.testing.assert_allclose(bare(onnx.load(out), {"x": X})["w"], 2 * X @ WEIGHTS, atol=1e-3)
    assert sorted(path.name for path in out.parent.rglob("*")) == ["m.onnx", "out.onnx", "scratch"]


def test_the_weights_of_a_large_model_are_not_sent_to_the_workers(large_file, monkeypatch):
    sizes = []
    load = WorkerSession.load

    def measured(session, subject, *arguments, **options):
        sizes.append(subject.ByteSize())
        return load(session, subject, *arguments, **options)

    monkeypatch.setattr(WorkerSession, "load", measured)
    result = edit(onnx.load(large_file), dims={"x[0]": "batch"})
    assert max(sizes) < WEIGHTS.nbytes
    np.testing.assert_allclose(bare(result, {"x": X})["y"], 2 * X @ WEIGHTS, atol=1e-3)
