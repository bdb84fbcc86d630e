"""The HTML report: as a file, and in a real browser when there is one."""

from html.parser import HTMLParser

import pytest

from onnxbind.conformance import write_html
from tests.conformance.reports.runs import case, hostile, report, varied


def test_the_page_refers_to_no_other_file_and_text_makes_no_element(tmp_path):
    class Tags(HTMLParser):
        def handle_starttag(self, tag, attributes):
            seen.append(tag)
            seen.extend(name for name, _ in attributes)

    seen = []
    write_html([hostile(), varied()], tmp_path / "page.html")
    text = (tmp_path / "page.html").read_text(encoding="utf-8")
    Tags().feed(text)
    assert (seen.count("script"), seen.count("style")) == (1, 1)
    assert not {"img", "link", "src", "href", "onerror"} & set(seen)
    assert "url(" not in text


@pytest.fixture(scope="module")
def tab(browser):
    page = browser.new_page()
    page.set_default_timeout(120_000)
    return page


@pytest.fixture
def show(tab, tmp_path):
    """Opens the page of some reports; any error or refusal in the browser's console fails the test."""
    complaints = []

    def complain(event):
        complaints.append(str(event))

    def show(*reports):
        write_html(reports, tmp_path / "page.html")
        tab.goto((tmp_path / "page.html").as_uri())
        return tab

    for event in ("console", "pageerror"):
        tab.on(event, complain)
    yield show
    for event in ("console", "pageerror"):
        tab.remove_listener(event, complain)
    assert complaints == []


def listed(page):
    return page.locator(".case:visible code").all_text_contents()


def rates(page):
    return [" ".join(row.split()) for row in page.locator(".rates:visible tbody tr").all_inner_texts()]


def test_findings_come_first_and_open_to_their_detail(show):
    page = show(varied())
    assert "20% 2 of 10 passed" in page.inner_text(".run")
    assert (listed(page)[0], listed(page)[5], listed(page)[-1]) == ("test_add_bcast", "test_dft", "test_add")
    assert "worst at [0, 1]" not in page.inner_text("#cases")
    page.click("summary >> text=test_add_bcast")
    assert "worst at [0, 1]" in page.inner_text("#cases")
    assert page.inner_text(".repeat") == "onnxbind test -k test_add_bcast"


def test_search_and_filters_combine(show):
    page = show(varied())
    page.fill("#search", "KERNEL add")
    assert (listed(page), page.inner_text("#count")) == (["test_add_int4"], "1 of 10")
    page.fill("#search", "no such thing")
    assert page.is_visible("text=No case matches.")
    page.fill("#search", "")
    page.click("[data-tag=wrong]")
    assert listed(page) == ["test_add_bcast", "test_dft"]
    page.click(".rates:visible >> text=DFT")
    assert listed(page) == ["test_dft"]
    page.click("#facets button")
    page.click("[data-tag=wrong]")
    assert len(listed(page)) == 10


def test_pass_rates_by_operator_element_type_and_opset(show):
    page = show(varied())
    assert rates(page) == ["Abs 100% 1/1", "Add 33.3% 1/3", "DFT 0% 0/1"]
    page.click(".rates:visible thead >> text=alpha")
    assert [row.split()[0] for row in rates(page)] == ["DFT", "Add", "Abs"]
    page.click("[data-tab='Element type']")
    assert rates(page) == ["float 50% 2/4"]
    page.click("[data-tab=Opset]")
    assert rates(page) == ["13 50% 2/4", "21 0% 0/1"]


def test_backends_side_by_side(show):
    other = report(case("test_abs"), case("test_add", "crashed"), backend="beta")
    page = show(varied(), other)
    assert rates(page) == ["Abs 100% 1/1 100% 1/1", "Add 33.3% 1/3 0% 0/1", "DFT 0% 0/1 not run"]
    page.click("[data-tag=differing]")
    assert "test_abs" not in listed(page)
    assert page.locator(".case:visible summary").first.inner_text().split() == [
        *("test_add", "passed", "surprise", "crashed")
    ]


def test_two_runs_of_a_backend_show_what_changed(show):
    page = show(report(case("test_abs", "wrong"), case("test_dft"), version="0.9"), varied())
    assert listed(page)[0] == "test_dft"
    assert "1 regressed 1 fixed 8 added" in page.inner_text("header")
    page.click("[data-tag=fixed]")
    assert listed(page) == ["test_abs"]


def test_a_long_list_is_cut_but_searched_whole(show):
    page = show(report(*(case(f"test_{index:03}") for index in range(250))))
    assert len(listed(page)) == 200
    page.fill("#search", "249")
    assert listed(page) == ["test_249"]
    page.fill("#search", "")
    page.click("text=Show all 250")
    assert len(listed(page)) == 250


def test_filters_narrow_one_another_and_are_kept_in_the_url(show):
    facts = {"operators": ("Add",), "element_types": ("float",), "opset": 13}
    other = report(case("test_add", "wrong", **facts), case("test_add_bcast", **facts), backend="beta")
    page = show(varied(), other)
    page.click(".rates:visible >> text=Add")
    page.click("[data-tab=Opset]")
    page.click(".rates:visible tbody >> text=13")
    page.click("[data-tag=wrong]")
    assert listed(page) == ["test_add", "test_add_bcast"]
    page.select_option("#run", label="beta 1.0")
    assert listed(page) == ["test_add"]
    page.reload()
    assert listed(page) == ["test_add"]


def test_the_matrix_counts_only_cases_with_one_operator(show):
    alone = {"operators": ("Add",), "subject": "Add", "subject_type": "float"}
    cases = [case(f"test_{index}", ulps=index, **alone) for index in range(600)]
    page = show(
        report(*cases, case("test_both", "wrong", operators=("Add", "Mul"), element_types=("float",)))
    )
    assert page.inner_text(".matrix:visible tbody").split() == ["Add", "100%", "599"]
    assert rates(page) == ["Add 100% 600/600"]
    page.click(".matrix:visible td")
    assert page.inner_text("#count") == "600 of 601"


def test_markup_in_a_report_stays_text(show):
    page = show(hostile())
    assert page.title() != "ran"
    assert listed(page)[0].startswith("</script></pre><img src=x")
    page.click(".rates:visible tbody button")
    assert len(listed(page)) == 1


def test_an_empty_report_says_so(show):
    assert "The report has no cases." in show(report(interrupted=True)).inner_text("main")


def test_a_phone_needs_no_sideways_scrolling_and_no_script(browser, tmp_path):
    write_html([varied(), varied("beta")], tmp_path / "page.html")
    page = browser.new_page(viewport={"width": 375, "height": 700}, java_script_enabled=False)
    page.goto((tmp_path / "page.html").as_uri())
    assert len(listed(page)) == 10
    assert not page.is_visible("#search")
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
