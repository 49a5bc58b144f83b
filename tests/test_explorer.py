"""The report in a real browser."""

import os
import shutil

import pytest
from helpers import read_rows, write_rows
from playwright.sync_api import expect, sync_playwright

import vicl
from vicl.core.records import Response
from vicl.report import explorer

pytestmark = pytest.mark.slow

HOSTILE = '</script></div><script>window.ran = 1</script><img src=x onerror="window.ran = 2"> {{ 7*7 }}'


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium")):
        assert os.environ.get("VICL_TEST_BROWSER") != "required", "chromium is not installed"
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def report(browser, tmp_path):
    """Yield a function that opens the report of `tmp_path`. A script error or a network request fails the test."""
    errors, pages = [], []

    def open_(width=1300, **options):
        pages.append(page := browser.new_page(viewport={"width": width, "height": 800}, **options))
        page.on("pageerror", lambda error: errors.append(error))
        page.on(
            "request", lambda request: request.url.startswith(("file:", "data:", "blob:")) or errors.append(request.url)
        )
        page.goto(vicl.make_report(tmp_path).path.as_uri())
        page.wait_for_selector("#cards .card")
        return page

    yield open_
    [page.close() for page in pages]
    assert not errors


@pytest.fixture
def results(fake, birds, tmp_path):
    """Results of a model that answers 2 (the prior label) zero-shot, 3 with the first context and 9 with the second."""
    contexts = {(): "{2}"}
    fake.reply = lambda request: Response(
        contexts.setdefault(request.context, "{9}" if contexts.keys() - {()} else "{3}"), None
    )
    return vicl.evaluate(fake.model, birds, [0, 2], 2, tmp_path, progress=False)


def read_matrix(page):
    return page.locator("#matrix button").all_inner_texts()


def test_explorer_filters_cards_and_confusion_matrix(results, fake, birds, report, tmp_path):
    vicl.evaluate(fake.model, birds, 0, out=tmp_path, seed=1, queries=4, progress=False)
    page = report()
    for filters, count in [
        ({}, 36),
        ({"shots": "0"}, 12),
        ({"outcome": "right"}, 6),
        ({"outcome": "prior"}, 6),
        ({"subset": "real"}, 0),
        ({"shots": "2", "outcome": "wrong"}, 12),
        ({"outcome": "prior"}, 0),
        ({"subset": "counterfactual", "outcome": "right"}, 6),
    ]:
        for name, value in filters.items():
            page.select_option(f"[name={name}]", value)
        expect(page.locator("#count")).to_have_text(f"{count} replies")
        expect(page.locator("#cards .card")).to_have_count(min(count, 12))

    for name in ("shots", "subset", "outcome"):
        page.select_option(f"[name={name}]", "")
    assert read_matrix(page) == ["6"] * 6 and page.locator("#matrix thead th").all_inner_texts() == [
        "",
        "2",
        "3",
        "(other)",
    ]
    page.click("#more")
    expect(page.locator("#cards .card")).to_have_count(36)
    page.get_by_label("3 answered as 2").click()
    expect(page.locator("#cards .card .prior")).to_have_count(6)
    page.select_option("[name=series]", index=1)
    expect(page.locator("#count")).to_have_text("4 replies")


def test_explorer_shows_query_across_shot_counts_with_demonstrations(results, birds, report):
    page = report()
    page.select_option("[name=outcome]", "prior")
    page.locator("#cards .card").first.click()
    expect(page.locator("#query")).to_contain_text("Label: 3; prior label: 2")
    assert page.locator("#across button").all_inner_texts() == ["✗ 2", "✓ 3", "✗ 9"]
    page.locator("#across button").nth(1).click()
    expect(page.locator("#chosen .card")).to_have_count(2)
    page.wait_for_function(
        "() => [...document.querySelectorAll('#detail img')].every((image) => image.naturalWidth == 160)"
    )


def test_explorer_escapes_responses_questions_and_names(fake, birds, report, tmp_path):
    write_rows(
        birds, [row | {"question": HOSTILE, "task": "<b>t", "id": f"<i>{row['file_name']}"} for row in read_rows(birds)]
    )
    fake.reply = lambda _: Response(f"{HOSTILE} replied", (0.5, 0.5), thought=HOSTILE, follow_up=HOSTILE)
    vicl.evaluate(fake.model, birds, [0, 2], 1, tmp_path, progress=False)
    page = report(bypass_csp=True)  # escaping must work without the Content Security Policy
    assert page.locator("#cards .reply").all_inner_texts() == [f"{HOSTILE} replied"] * 12
    page.locator("#cards .card").nth(1).click()
    assert page.locator("#detail").inner_text().count(HOSTILE) == 6 and "<i>" in page.locator("#query h3").inner_text()
    assert page.evaluate("window.ran") is None and page.locator("img[src=x]").count() == 0
    assert page.locator("[name=part]").inner_text() == "<b>t (complex)" and page.locator("script").count() == 2


def test_explorer_reports_truncation_and_counts_all_responses(results, report, monkeypatch):
    assert report().locator("#partial").count() == 0
    monkeypatch.setattr(explorer, "MOST_REPLIES", 8)
    page = report()
    expect(page.locator("#partial")).to_have_text("This page holds 8 of the 36 replies.")
    expect(page.locator("#count")).to_have_text("36 replies, of which this page holds 8")
    assert read_matrix(page) == ["6"] * 6


@pytest.mark.parametrize("width", [400, 1300])
def test_report_shows_heading_verdict_and_figure_in_initial_viewport(results, report, width):
    page = report(width)
    for selector in ("h1", "#grid .verdict", "#lead"):
        expect(page.locator(selector)).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") <= width
