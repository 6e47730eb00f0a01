import shutil

import pytest

from cgpo_lightning.report.page import report

MARKUP = (
    "</script><script>window.ran = 1</script><!-- <img src=x onerror='window.ran = 1'> &amp; $\\frac{1}{2}$ {{ 1 }}"
)


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("chromium is not on PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report, which must log no error and ask for nothing but itself."""
    page, target = browser.new_page(), tmp_path / "page.html"
    errors, requests = [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", lambda request: requests.append(request.url))

    def open_report(source):
        report(str(source), str(target))
        page.goto(target.as_uri())
        return page

    yield open_report
    page.close()
    assert errors == []
    assert requests == [target.as_uri()]


def test_a_pair_shows_its_steps_fork_candidates_and_branches(show, pair, save):
    row = pair(tokens=["We", " add", " 2", " and", " 3"], fork=2, confidences=[0.05, 0.9, 0.01, 0.1, 0.0999])
    page = show(save([row]))
    assert page.text_content(".response") == "We add 2 and 3"
    assert page.text_content(".token.fork") == "2"
    assert page.locator(".response .step + .token").all_text_contents() == ["2", " 3"]
    assert page.locator(".candidate code").all_text_contents() == [f"␣c{index}" for index in range(8)]
    for side in ("chosen", "rejected"):
        index = row[f"{side}_candidate"]
        assert page.text_content(f".candidate.{side}").startswith(f"␣c{index}")
        assert page.text_content(f".candidate.{side}").endswith(f"{row['candidate_rewards'][index]:.2f}")
        assert page.text_content(f".branch.{side} .text") == "We add" + row[side]
    left, right = (page.locator(f".branch.{side}").bounding_box() for side in ("chosen", "rejected"))
    assert left["y"] == right["y"] and left["x"] + left["width"] < right["x"]


def test_search_sorting_and_keys(show, pair, save):
    rows = [pair(seed) for seed in range(12)]
    page = show(save(rows))
    page.select_option("#order", "Least confident fork")
    expected = [row["question"] for row in sorted(rows, key=lambda row: min(row["confidences"]))]
    assert page.locator(".entry > div:first-child").all_text_contents() == expected
    page.press("#list", "ArrowDown")
    assert page.text_content(".question") == expected[1]
    page.click("#pair-4")
    assert page.text_content(".question") == "Question 3?"
    for query, found in [("QUESTION 1", 3), ("#1", 1), ("no such text", 0), ("", 12)]:
        page.fill("#search", query)
        assert page.locator(".entry").count() == found


def test_markup_and_latex_stay_text(show, pair, save, tmp_path):
    row = pair(tokens=[MARKUP] * 3, question=MARKUP, chosen=MARKUP, candidate_tokens=[MARKUP] * 8, problem_id=MARKUP)
    save([row], summary={"dropped": {MARKUP: 1}})
    (tmp_path / "config.yaml").write_text(f"data:\n  template: |-\n    {MARKUP}\n")
    page = show(tmp_path)
    for selector in (".question", ".response", ".branch.chosen", "#dropped", "#config"):
        assert MARKUP in page.text_content(selector)
    assert page.evaluate("[window.ran, document.images.length, document.scripts.length]") == [None, 0, 2]


def test_ready_made_pairs_can_be_browsed_among_built_ones(show, pair, save):
    page = show(save([pair(), {"prompt": "1 + 1 =", "chosen": " 2", "rejected": " 3"}], "pairs.jsonl"))
    page.click("#pair-2")
    assert page.locator("#pair .text").all_text_contents() == ["1 + 1 =", " 2", " 3"]


def test_a_run_fits_a_phone_and_follows_dark_mode(show, run):
    page = show(run)
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 380
    red = "Number(getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0])"
    light = page.evaluate(red)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(red) < 128 < light
