"""What the loader finds reaches the outcomes and the output of `onnxbind test`."""

import json
import shutil

from tests.paths import DATA
from tests.testdata_loader.folders import DIFFERENCE, NEG, A, B, floats, sound_case, write_case


def run(cli, tmp_path, *arguments):
    result = cli("test", *arguments, "--backend", "reference", "-j", "1", "--json", tmp_path / "report.json")
    cases = json.loads((tmp_path / "report.json").read_text())["cases"]
    return result.output, {case["name"]: case["outcome"] for case in cases}


def test_an_untidy_archive(cli, tmp_path):
    tree = tmp_path / "tree"
    write_case(tree / "extra", input_0=A, input_1=B, output_0=("y", DIFFERENCE), output_1=A)
    write_case(sound_case(tree / "second_set_differs"), data_set="more", input_0=A, input_1=B, output_0=A)
    write_case(tree / "gap", input_0=A, input_2=B, output_0=DIFFERENCE)
    sound_case(tree / "mobile", model="model.ort")
    write_case(tree / "tight", NEG, input_0=floats(1), output_0=floats(-1.0001))
    (tree / "tight" / "data.json").write_text('{"rtol": 1e-6}')
    write_case(tree / "clamped", NEG, input_0=floats(4, -300), output_0=floats(0, 255))
    (tree / "clamped" / "config.txt").write_text("post_processing: true")
    output, outcomes = run(cli, tmp_path, shutil.make_archive(tmp_path / "zoo", "gztar", tree))
    assert outcomes == {
        "extra": "passed",
        "second_set_differs": "wrong",
        "gap": "invalid",
        "mobile": "unsupported",
        "tight": "wrong",
        "clamped": "passed",
    }
    assert "output_1.pb: extra" in output


def test_a_mapping_from_the_command_line(cli, tmp_path):
    case = write_case(tmp_path / "swapped", input_0=B, input_1=A, output_0=DIFFERENCE, output_1=A)
    assert run(cli, tmp_path, case, "--mapping", DATA / "formats" / "mapping-1.json")[1] == {
        "swapped": "passed"
    }
