"""The metrics file of a run, and the plot of its loss."""

import json
import math
from xml.etree import ElementTree

import pytest

from onnxbind import FormatError
from onnxbind.training import Evaluation, MetricsLog, TrainingStep
from onnxbind.training._metrics import loss_plot, read_metrics
from tests.paths import DATA

SVG = "{http://www.w3.org/2000/svg}"


def curves(svg):
    lines = ElementTree.fromstring(svg).iter(f"{SVG}polyline")
    return {
        line.get("class"): [tuple(map(float, point.split(","))) for point in line.get("points").split()]
        for line in lines
    }


def test_a_resumed_log_keeps_each_event_once_as_far_as_its_step(tmp_path):
    path = tmp_path / "metrics.jsonl"
    log = MetricsLog(path, 0)
    log.add_step(TrainingStep(1, 0, 0.5, 0.1))
    log.add_evaluation(Evaluation(1, 10, math.nan, None, {}))
    log.add_step(TrainingStep(2, 0, 0.25, 0.1))
    MetricsLog(path, 1).add_evaluation(Evaluation(1, 10, 3.0, None, {}))
    assert list(map(json.loads, path.read_text().splitlines())) == [
        {"format": 1},
        {"kind": "step", "step": 1, "epoch": 0, "loss": 0.5, "learning_rate": 0.1},
        {"kind": "evaluation", "step": 1, "loss": None, "accuracy": None, "samples": 10},
    ]


@pytest.mark.parametrize(("last", "title"), [(30.0, "Loss"), (31.0, "Loss (log scale)")])
def test_losses_that_span_over_a_factor_of_30_get_a_log_scale(last, title):
    assert f">{title}<" in loss_plot([(1, 1.0), (2, last)], [])


def test_metrics_files_of_format_1_open_and_others_are_refused(tmp_path):
    assert [record["kind"] for record in read_metrics(DATA / "formats" / "metrics-1.jsonl")] == [
        "step",
        "evaluation",
    ]
    for text, message in [
        ('{"format": 2}\n', "a newer onnxbind"),
        ('{"format": 1}\n[]\n', "damaged"),
        ("", "damaged"),
    ]:
        (tmp_path / "m").write_text(text)
        with pytest.raises(FormatError, match=message):
            read_metrics(tmp_path / "m")


@pytest.mark.parametrize(
    "losses",
    [
        [0.0],
        [2.0, 2.0],
        [-3.0, 1.0],
        [1e-9, 1e30],
        [1e-45, 0.0],
        [1.0, math.nan],
        [1 / n for n in range(1, 9999)],
    ],
    ids=lambda losses: str(losses[:2]),
)
def test_every_curve_stays_inside_the_plot(losses):
    points = curves(loss_plot(list(enumerate(losses, 1)), []))["training"]
    assert 1 <= len(points) <= 400
    assert all(72 <= x <= 736 and 56 <= y <= 368 for x, y in points)
    if losses[0] > losses[-1] > 0:
        assert points[0][1] < points[-1][1]
