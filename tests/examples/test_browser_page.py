"""The browser example's page, in Chromium."""

import io
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load, load_file, save_file

from tests.examples import bundles
from tests.examples.bundles import BROWSER, STATE, change, contents, digits, needs_packages, serving
from tests.training.tuning.exports import steps

pytestmark = [pytest.mark.slow, needs_packages]

ROWS = 40  # Two batches, so a press of Train takes 12 steps.
FULL_DISK = """IDBObjectStore.prototype.put = function () { this.transaction.abort(); }"""
COUNT_WRITES = """window.writes = 0;
    const { put } = IDBObjectStore.prototype;
    IDBObjectStore.prototype.put = function (run) { writes++; return put.call(this, run); }"""
NO_STORAGE = """IDBFactory.prototype.open = () => { throw new DOMException("No", "SecurityError"); }"""


@pytest.fixture(scope="module")
def whole_bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("digits")
    digits()["write_bundle"](folder)
    return folder


@pytest.fixture
def folder(whole_bundle, tmp_path):
    """The bundle that the page is served, with few rows."""
    folder = shutil.copytree(whole_bundle, tmp_path / "bundle")
    data = load_file(folder / "data.safetensors")
    save_file({name: array[:ROWS] for name, array in data.items()}, folder / "data.safetensors")
    return folder


@pytest.fixture
def new_tab(browser, folder):
    with serving(folder.parent) as address, browser.new_context(base_url=address) as context:
        yield context.new_page


@pytest.fixture
def page(new_tab):
    return new_tab()


def visit(page):
    """Loads the page, and gives its first status."""
    page.goto("/")
    page.locator("#status", has_not_text="Loading").wait_for()
    return page.inner_text("#status")


def step_count(page):
    return int(re.match(r"After (\d+) steps", page.inner_text("#status"))[1])


def train(page):
    page.click("#train")
    page.locator("#train", has_not_text="Pause").wait_for(timeout=120_000)


def saved(page, button="#save"):
    with page.expect_download() as download:
        page.click(button)
    assert download.value.suggested_filename == STATE
    return download.value.path().read_bytes()


def plotted(page):
    return len(page.get_attribute("#plot", "points").split())


def train_in_node(folder, count):
    subprocess.run(["node", BROWSER / "train.mjs", folder, str(count)], check=True, capture_output=True)


def test_it_learns_reads_a_drawing_and_saves_its_state(page, folder, whole_bundle, tmp_path):
    shutil.copy(whole_bundle / "data.safetensors", folder)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    visit(page)
    train(page)
    assert float(re.search(r"(\S+)%", page.inner_text("#status"))[1]) > 95
    _, held_out = digits()["training_and_held_out"]()
    for label in held_out["labels"][:3]:
        page.press("#example", "Enter")
        page.get_by_text(f"It reads a {label}").wait_for()
    pad = page.locator("#pad").bounding_box()
    ring = [
        (pad["x"] + 112 + 45 * np.cos(at), pad["y"] + 112 + 80 * np.sin(at)) for at in np.linspace(0, 6.3, 30)
    ]
    page.mouse.move(*ring[0])
    page.mouse.down()
    for point in ring:
        page.mouse.move(*point)
    page.mouse.up()
    page.get_by_text("It reads a 0").wait_for()
    (folder / STATE).write_bytes(saved(page))
    session = digits()["new_session"](tmp_path / "artifacts")
    session.load_bundle(folder)
    assert session.eval_step(held_out).at(0) < 0.2
    assert all(url.removeprefix("blob:").startswith(page.url) for url in requests)


def test_training_goes_on_after_a_reload_as_if_there_was_none(page, folder, tmp_path):
    visit(page)
    train(page)
    before = saved(page)
    assert visit(page).startswith("After 12 steps")
    assert "Restored the state of 12 steps" in page.inner_text("#kept")
    assert page.inner_text("#earlier") == ""
    assert plotted(page) == 12
    assert saved(page) == before
    train(page)
    session = digits()["new_session"](tmp_path / "artifacts")
    data = load_file(folder / "data.safetensors")
    for first in [0, 32] * 12:
        steps(session, {name: array[first : first + 32] for name, array in data.items()}, 1)
    session.export_bundle(tmp_path / "expected")
    expected = load_file(tmp_path / "expected" / STATE)
    np.testing.assert_allclose(load(saved(page))["last"], expected["last"], atol=2e-3)


def test_a_pause_or_a_reload_in_the_middle_keeps_every_step_shown(page, folder, whole_bundle):
    shutil.copy(whole_bundle / "data.safetensors", folder)
    visit(page)
    page.click("#train")
    page.locator("#status", has_not_text="After 0").wait_for()
    assert page.is_disabled("#reset")
    shown = plotted(page)
    visit(page)
    restored = step_count(page)
    assert shown <= restored < 270
    page.evaluate(
        "async () => { train.click(); await new Promise((go) => setTimeout(go, 200)); train.click(); }"
    )
    page.get_by_text("Train more").wait_for()
    assert restored <= step_count(page) < restored + 270
    assert plotted(page) == step_count(page)


def test_a_newer_file_is_shown_with_its_steps_despite_the_cache(page, folder):
    os.utime(folder / STATE, (1e9, 1e9))  # A browser trusts its copy of an old file for long.
    visit(page)
    train_in_node(folder, 3)
    os.utime(folder / STATE, (1e9, 1e9))
    assert visit(page).startswith("After 3 steps")
    train(page)
    in_browser = saved(page)
    train_in_node(folder, 12)
    assert contents(in_browser) == contents((folder / STATE).read_bytes())


def test_a_changed_file_wins_and_the_browsers_state_stays_until_it_is_discarded(page, folder):
    visit(page)
    train(page)
    earlier = saved(page)
    train_in_node(folder, 3)
    assert visit(page).startswith("After 3 steps")
    train(page)
    assert visit(page).startswith("After 15 steps")
    assert "earlier state of 12 steps" in page.inner_text("#earlier")
    page.click(".discard")  # With no listener, the question is answered with Cancel.
    assert saved(page, ".save") == earlier
    page.on("dialog", lambda dialog: dialog.accept())
    page.click(".discard")
    page.locator("#earlier li").wait_for(state="detached")
    assert visit(page).startswith("After 15 steps")
    assert page.inner_text("#earlier") == ""


def test_another_graph_does_not_get_the_browsers_state(page, folder):
    visit(page)
    train(page)
    graph = (folder / "step.onnx").read_bytes()
    (folder / "step.onnx").write_bytes(graph.replace(b"Relu", b"Tanh"))
    assert visit(page).startswith("After 0 steps")
    assert "earlier state of 12 steps" in page.inner_text("#earlier")


def test_a_saved_state_in_the_folder_is_no_conflict(page, folder):
    visit(page)
    train(page)
    (folder / STATE).write_bytes(saved(page))
    assert visit(page).startswith("After 12 steps")
    assert page.inner_text("#earlier") == ""


def test_a_second_tab_carries_on_from_the_first(new_tab):
    first = new_tab()
    second = new_tab()
    visit(first)
    visit(second)
    train(first)
    train(second)
    assert step_count(second) == 24
    train(first)
    assert step_count(first) == 36
    assert plotted(first) == 36


def test_a_tab_that_is_behind_does_not_overwrite_one_that_is_ahead(page):
    visit(page)
    counts = page.evaluate("""async () => {
        const { keep, keptRuns } = await import("/store.mjs");
        await Promise.all([5, 9, 7].map((steps) => keep({ start: "same", steps })));
        return (await keptRuns()).map((run) => run.steps);
    }""")
    assert counts == [9]


def test_start_over_asks_and_goes_back_to_the_file(page):
    visit(page)
    train(page)
    page.click("#reset")  # With no listener, the question is answered with Cancel.
    assert visit(page).startswith("After 12 steps")
    page.on("dialog", lambda dialog: dialog.accept())
    page.click("#reset")
    page.get_by_text("After 0 steps").wait_for()


def test_a_damaged_state_in_the_browser_can_be_dropped(page):
    visit(page)
    train(page)
    page.evaluate("""async () => {
        const { keep, keptRuns } = await import("/store.mjs");
        const [run] = await keptRuns();
        await keep({ ...run, steps: 13, state: run.state.slice(0, 5000) });
    }""")
    assert "The state in this browser is damaged" in visit(page)
    page.on("dialog", lambda dialog: dialog.accept())
    page.click("#reset")
    page.get_by_text("After 0 steps").wait_for()


def asks_before_leaving(page):
    return page.evaluate("!dispatchEvent(new Event('beforeunload', { cancelable: true }))")


@pytest.mark.parametrize("storage", [FULL_DISK, NO_STORAGE], ids=["full", "refused"])
def test_without_storage_it_trains_and_guards_the_unsaved_steps(page, storage):
    page.add_init_script(storage)
    visit(page)
    assert not asks_before_leaving(page)
    train(page)
    assert step_count(page) == 12
    assert "cannot keep the training" in page.inner_text("#kept")
    assert asks_before_leaving(page)
    assert load(saved(page))["optimizer/step"] == 12
    assert not asks_before_leaving(page)


def test_storage_that_is_full_for_a_while_costs_no_steps(page):
    visit(page)
    train(page)
    page.evaluate(f"() => {{ window.put = IDBObjectStore.prototype.put; {FULL_DISK} }}")
    train(page)
    assert asks_before_leaving(page)
    page.evaluate("() => { IDBObjectStore.prototype.put = window.put; }")
    train(page)
    assert not asks_before_leaving(page)
    assert visit(page).startswith("After 36 steps")


@pytest.mark.parametrize(("name", "value"), [("image", np.nan), ("labels", 99)])
def test_a_failed_step_is_told_and_the_page_stays_usable(page, folder, name, value):
    array = load_file(folder / "data.safetensors")[name]
    array[35] = value
    change(folder / "data.safetensors", **{name: array})
    visit(page)
    train(page)
    assert page.inner_text("#status").startswith("step 2 failed: ")
    assert page.is_enabled("#reset")
    state = load(saved(page))
    assert state["optimizer/step"] == 1
    assert np.isfinite(state["last"]).all()
    page.click("#example")
    page.get_by_text("It reads a").wait_for()


@pytest.mark.parametrize("rate", [30, 1e15])
def test_a_blow_up_leaves_the_state_as_it_was(page, folder, rate):
    visit(page)
    train(page)
    before = saved(page)
    bundles.change_manifest(folder, learning_rate=rate)
    visit(page)
    train(page)
    assert "the training has diverged" in page.inner_text("#status")
    assert "back at 12 steps" in page.inner_text("#status")
    assert saved(page) == before
    page.click("#example")
    page.get_by_text("It reads a").wait_for()
    assert visit(page).startswith("After 12 steps")
    assert saved(page) == before


def test_a_late_blow_up_undoes_the_steps_that_were_kept(page, folder):
    visit(page)
    train(page)
    before = saved(page)
    # The weights of the first step pass, and those of the second do not.
    bundles.change_manifest(folder, learning_rate=1.25)
    page.add_init_script(COUNT_WRITES)
    visit(page)
    train(page)
    assert page.evaluate("writes") > 0
    assert "back at 12 steps" in page.inner_text("#status")
    assert plotted(page) == 12
    assert visit(page).startswith("After 12 steps")
    assert saved(page) == before


def test_scores_that_overflow_are_told(page, folder):
    change(folder / STATE, **{name: load_file(folder / STATE)[name] * 1e30 for name in ("first", "last")})
    visit(page)
    page.click("#example")
    page.get_by_text("its scores are not finite").wait_for()


def test_each_damaged_file_is_named_and_costs_no_training(page, folder):
    visit(page)
    train(page)
    for path, how in zip(sorted(folder.iterdir()), [*bundles.DAMAGES, "halved"], strict=True):
        whole = path.read_bytes()
        bundles.damage(path, how)
        status = visit(page)
        assert status.startswith(f"{path.name}: ")
        assert ("python ../digits.py bundle" in status) == (how == "missing")
        assert page.is_disabled("#train")
        path.write_bytes(whole)
    assert visit(page).startswith("After 12 steps")


@pytest.mark.parametrize(
    ("pattern", "answer", "message"),
    [
        ("**/manifest.json", {"status": 503}, "manifest.json: the server answered with status 503"),
        ("**/manifest.json", {"content_type": "text/html"}, "manifest.json: the server sent a web page"),
        ("**/node_modules/**", {"status": 404}, "Run: npm install"),
    ],
)
def test_a_servers_refusal_is_explained(page, pattern, answer, message):
    page.route(pattern, lambda route: route.fulfill(body="<b>No</b>", **answer))
    assert message in visit(page)


def test_a_bundle_that_reads_no_digits_is_refused(page, folder):
    bundles.line(folder)
    shutil.copy(folder / "data.safetensors", folder / "held-out.safetensors")
    assert 'this page needs a network from "image" to "logits"' in visit(page)


def test_the_keyboard_reaches_every_button(page):
    visit(page)
    reached = []
    for _ in range(5):
        page.keyboard.press("Tab")
        reached.append(page.evaluate("document.activeElement.id"))
    assert reached == ["train", "save", "reset", "clear", "example"]


def contrast(one, other):
    """WCAG's ratio of two colours, with a gamma of 2.2 for sRGB."""
    dark, light = sorted((colour / 255) ** 2.2 @ [0.2126, 0.7152, 0.0722] for colour in (one, other))
    return (light + 0.05) / (dark + 0.05)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_pad_and_its_ink_stand_out(page, scheme):
    page.emulate_media(color_scheme=scheme)
    visit(page)
    page.click("#pad", position={"x": 100, "y": 100})
    pad = page.locator("#pad").bounding_box()
    pixels = np.asarray(Image.open(io.BytesIO(page.screenshot())).convert("RGB"))
    pixels = pixels[int(pad["y"]) :, int(pad["x"]) - 8 :]
    around, empty, ink = pixels[100, 0], pixels[100, 30], pixels[100, 108]
    assert contrast(around, empty) > 3
    assert contrast(empty, ink) > 3
