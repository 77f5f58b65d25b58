import pytest

from search.report.page import write_report
from tests.search.report import runs

LABELS = ("<b>x</b> &amp;", "</script><p id=x>", "007")


@pytest.fixture
def show(browser):
    """Opens a run's report offline. Afterwards, it must have asked for nothing and said nothing."""
    context, events = browser.new_context(offline=True), []

    def open_report(run, width):
        page, address = context.new_page(), write_report(run).as_uri()
        page.set_viewport_size({"width": width, "height": 800})
        page.on("console", lambda message: message.type == "error" and events.append(message.text))
        page.on("pageerror", events.append)
        page.on("request", lambda request: request.url != address and events.append(request.url))
        page.goto(address, timeout=120_000)
        page.wait_for_selector("body.drawn", timeout=120_000)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator(".chart:not(:has(svg .trace, svg .hm))").count() == 0
        return page

    yield open_report
    context.close()
    assert events == []


def test_a_full_report_draws_every_chart_on_a_phone_and_keeps_labels_as_text(show, tmp_path):
    run = runs.searched(tmp_path, 200, seeds=3, dataset_name=LABELS[1], data_warnings=LABELS)
    page = show(runs.add_test(run, attributes=LABELS), width=390)
    charts = {
        name: page.locator(f"#{name} .chart").count()
        for name in ("test", "errors", "prototypes", "search", "parameters")
    }
    assert charts == {"test": 1, "errors": 3, "prototypes": 2, "search": 2, "parameters": 6}
    ticks = page.get_by_role("img", name="Attribute confusion").locator(".ytick text")
    assert sorted(ticks.all_text_contents()) == sorted(LABELS)
    assert LABELS[0] in page.locator("#table-pairs").inner_text()
    assert page.locator("#x, main b").count() == 0


def test_the_first_screen_says_what_to_quote_and_which_settings_mattered(show, tmp_path):
    page = show(runs.add_test(runs.searched(tmp_path, 60, seeds=3)), width=1280)
    header = page.locator("header")
    assert header.bounding_box()["height"] < 800
    assert page.locator(".figures dt").all_inner_texts() == ["For a paper", "Gain from the search"]
    assert page.locator(".figures .value").first.inner_text().startswith("test HM")
    assert "lr matters" in header.inner_text()
    assert page.locator("#table-importances tbody td").first.inner_text() == "lr"


def test_a_report_of_one_trial_opens(show, tmp_path):
    page = show(runs.searched(tmp_path, 1), width=1280)
    assert page.locator("h1").inner_text().startswith("Trial 0 has the best settings")
    assert page.locator(".chart").count() == 1
    page.locator(".chart").hover()
    with page.expect_download() as saving:
        page.locator(".modebar-btn").click()
    assert saving.value.suggested_filename == "Learning curves.svg"
    assert "Validation HM" in saving.value.path().read_text(encoding="utf-8")


def test_a_report_where_all_failed_opens(show, tmp_path):
    page = show(runs.failed(tmp_path, error="<class 'OSError'> " + "x" * 300), width=390)
    assert "<class 'OSError'>" in page.locator("#failures").inner_text()
