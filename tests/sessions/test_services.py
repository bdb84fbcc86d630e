"""What a service needs: awaiting, pickling, profiling, .ort files and custom operators."""

import asyncio
import json
import pickle
import shutil
import subprocess
import threading

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest

from onnxbind import Session, Signature, UnsupportedError
from tests.paths import DATA
from tests.sessions.models import AFFINE, COUNTER, FOREVER, floats, model, on_both, session

X = floats([1, 1, 1])


@on_both
def test_cancelling_the_task_stops_the_run(backend):
    counter = session(COUNTER, backend)

    async def scenario():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(counter.run_async([FOREVER]), 0.1)
        return await asyncio.gather(*(counter.run_async([n]) for n in range(1, 4)))

    assert [float(each["total"]) for each in asyncio.run(scenario())] == [1, 2, 3]


def test_timeouts_share_one_thread():
    plan = session(AFFINE).plan()
    plan(X, timeout=60)
    before = set(threading.enumerate())
    for _ in range(50):
        plan(X, timeout=60)
        assert set(threading.enumerate()) <= before


@on_both
def test_a_session_and_a_plan_travel_without_their_files(backend, tmp_path):
    stored = model(AFFINE)
    stored.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(floats(1, 2, 3), "w"))
    onnx.save(stored, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    original = Session(tmp_path / "m.onnx", backend=backend, strict=True)
    shipped = pickle.dumps((original, original.plan()))
    shutil.rmtree(tmp_path)
    twin, plan = pickle.loads(shipped)
    assert twin.backend == backend
    assert twin.run([X])["y"].tolist() == plan(X)[0].tolist() == [[2, 3, 4]]
    with pytest.raises(Exception, match="float"):
        twin.run([X.astype(float)])


def test_options_that_cannot_travel_are_refused_with_the_remedy():
    with pytest.raises(UnsupportedError, match="give them as a dict"):
        pickle.dumps(session(AFFINE, options=onnxruntime.SessionOptions()))


@pytest.mark.slow
def test_a_dask_cluster_scores_a_table():
    from dask import dataframe, distributed

    table = pd.DataFrame(np.arange(300.0).reshape(100, 3), columns=list("abc"))

    def score(part, scorer):
        return pd.Series(scorer.run(part)["y"].sum(axis=1), part.index)

    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**settings) as cluster, distributed.Client(cluster):
        parts = dataframe.from_pandas(table, npartitions=4)
        found = parts.map_partitions(score, session(AFFINE), meta=(None, "f4")).compute()
    assert found.tolist() == (table.to_numpy() @ [1, 2, 3] + 3).tolist()


def test_an_ort_file_runs_and_shows_its_signature(cli, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "m.ort"), 3
    onnxruntime.InferenceSession(model(AFFINE).SerializeToString(), options)
    assert Signature.from_model(tmp_path / "m.ort") == Signature.from_model(model(AFFINE))
    assert Session(tmp_path / "m.ort").run([X])["y"].tolist() == [[2, 3, 4]]
    assert "float[n,3]" in cli("inspect", tmp_path / "m.ort").stdout


def test_an_ort_file_keeps_its_denotations(tmp_path):
    made = model(AFFINE)
    declared = made.graph.input[0].type
    declared.denotation = "TENSOR"
    declared.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    declared.tensor_type.shape.dim[1].denotation = "DATA_FEATURE"
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "m.ort")
    options.log_severity_level = 3
    onnxruntime.InferenceSession(made.SerializeToString(), options)
    entry = Signature.from_model(tmp_path / "m.ort", derive=True).to_json()["inputs"][0]
    assert entry["denotations"] == ["TENSOR"]
    assert entry["dim_denotations"] == ["DATA_BATCH", "DATA_FEATURE"]


def test_a_profile_is_read_and_leaves_no_file(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    profiled = session(AFFINE, profile=True, optimization="disable")
    profiled.run([X])
    assert profiled.end_profiling().seconds_by_operator().keys() == {"Mul", "Add"}
    assert not any(tmp_path.iterdir())
    onnx.save(model(AFFINE), "m.onnx")
    assert cli("run", "m.onnx", "-", "--profile", "trace.json", input="[[1, 1, 1]]").exit_code == 0
    assert any(event["cat"] == "Node" for event in json.loads((tmp_path / "trace.json").read_text()))


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_command_line_loads_a_library_of_operators(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "ops.so", DATA / "marks_its_loading.c"], check=True)
    onnx.save(model(AFFINE), "m.onnx")
    assert cli("run", "m.onnx", "-", "--custom-ops", "ops.so", input="[[1, 1, 1]]").exit_code == 0
    assert (tmp_path / "registered").exists()
    refused = cli("run", "m.onnx", "-", "--custom-ops", "m.onnx", input="[[1, 1, 1]]")
    assert (refused.exit_code, "cannot be loaded as custom operators" in refused.stderr) == (2, True)
