import shutil
import zlib

import pytest
import tiny

import cgpo_lightning
from cgpo_lightning import CGPODataModule, CGPOModule, charts
from cgpo_lightning.report import sample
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
    page, target = browser.new_page(has_touch=True), tmp_path / "page.html"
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
        assert page.text_content(f".candidate.{side}").endswith(f"{row['candidate_rewards'][index]:.2g}")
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


def test_the_picked_pair_stays_and_search_explains_itself(show, pair, save, monkeypatch):
    monkeypatch.setattr(sample, "MAX_PAIRS", 10)
    page = show(save([pair(seed, problem_id=f"ab{seed}cdef99") for seed in range(30)]))
    numbers = [int(entry.get_attribute("id").removeprefix("pair-")) for entry in page.locator(".entry").all()]
    page.click(f"#pair-{numbers[3]}")
    page.select_option("#order", "Latest fork")
    for query, found in (("cdef9", 0), (f"ab{numbers[3] - 1}cdef99", 1), ("", 10)):
        page.fill("#search", query)
        assert page.locator(".entry").count() == found
    assert page.text_content(".question") == f"Question {numbers[3] - 1}?"
    page.fill("#search", f"#{(missing := min(set(range(1, 31)) - set(numbers)))}")
    assert page.text_content("#pair").startswith(f"Pair {missing} is not in this page's sample of 10 pairs")


def test_rewards_that_differ_read_differently_and_zero_counts_are_shown(show, pair, save):
    row = pair(candidate_rewards=[0.9, 0.001, 0.0012, 1e-5, 0, 0.5001, 0.5002, -3])
    page = show(save([row], summary={"dropped": {}, "responses": 1, "cut_off": 0}))
    assert len(set(page.locator(".candidate .measure:last-child").all_text_contents())) == 8
    assert "0 of 1 responses were cut off" in page.text_content("#dropped") and "Dropped0" in page.text_content(
        "#dropped"
    )


def test_a_real_run_of_many_steps_shows_true_values_its_rounds_its_trees_and_what_changed(show, llama, monkeypatch):
    monkeypatch.setattr(charts, "MAX_POINTS", 100)
    tiny.replace_grader(
        monkeypatch, lambda texts: [bool(text) and zlib.crc32(text.encode()) % 2 == 0 for text in texts]
    )
    problems = tiny.make_problems(92)
    options = {"samples_per_problem": 8, "rounds": 2, "pairs_per_step": 1, "max_new_tokens": 24, "temperature": 1}
    files = [
        tiny.write_jsonl(name, rows) for name, rows in (("sums.jsonl", problems[:80]), ("held.jsonl", problems[80:]))
    ]
    data = CGPODataModule(llama, problems=files[0], validation_problems=files[1], **options)
    run = cgpo_lightning.fit(CGPOModule(llama, learning_rate=1e-3), data, tiny.make_trainer(max_epochs=2)).run
    losses, page = tiny.metric(run.folder, "train/loss"), show(run.folder)
    assert len(losses) > 200 and "Dropped: never solved" in page.text_content("#dropped")
    assert "Trained on: sums.jsonlReward: the problems' answersValidated on: held.jsonl" in page.text_content("header")

    figure = page.locator("figure", has_text="Loss").first
    figure.locator("svg").focus()
    page.keyboard.press("Home")
    read = {}
    for _ in range(100):
        step, value = figure.locator(".readout").text_content().removeprefix("step ").split(": training ")
        read[int(step)] = float(value)
        page.keyboard.press("ArrowRight")
    assert read == pytest.approx({step: losses[step - 1] for step in read}, rel=1e-3)
    assert max(read.values()) == pytest.approx(max(losses), rel=1e-3) and len(losses) in read
    figure.locator("svg").tap()
    assert not figure.locator(".readout").text_content().startswith(f"step {len(losses)}:")
    assert page.locator("figure", has_text="Validation accuracy").locator(".diamond").count() == 5

    before, after = (tiny.read_jsonl(run.results(name)) for name in ("before", "after"))
    for kind, was in (("fixed", False), ("broken", True)):
        flipped = [(b, a) for b, a in zip(before, after, strict=True) if b["correct"] == was != a["correct"]]
        assert page.locator(f"#{kind} details:not(.more) > summary").all_text_contents() == [
            row["question"] for row, _ in flipped
        ]
        assert page.locator(f"#{kind} .branch").count() == 2 * len(flipped)
    assert page.locator("#changes details").count() and page.locator("#rounds tr").count() == 3
    page.locator(".entry", has_text="3 responses").first.click()
    assert page.locator("#pair .branch.chosen").count() == 3


def test_a_search_shows_each_try_under_the_one_that_it_forks(show, save):
    tried = ["2 + 3 = 6", "2 * 3 = 6", "2 + 3 = 5"]
    row = {"prompt": "2 + 3?", "chosen": tried[2], "rejected": tried[0], "tried": tried}
    page = show(save([row]))
    assert page.locator(".tries > li > ul > li .shared").all_text_contents() == ["2 ", "2 + 3 = "]
    assert page.text_content(".tries .chosen").endswith(tried[2])
