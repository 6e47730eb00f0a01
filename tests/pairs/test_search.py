"""The default recipe: solutions first, and then best-first search."""

import json
import zlib
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import tiny
import torch

import cgpo_lightning
from cgpo_lightning import CGPODataModule, CGPOError, CGPOModule
from cgpo_lightning.cli import main
from cgpo_lightning.pairs.files import read_summary
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.recipes import Recipe, Search, Start
from cgpo_lightning.recipes.best_first import BestFirst
from cgpo_lightning.recipes.given import GivenSolutions
from cgpo_lightning.runs import state

PROBLEMS = tiny.make_problems(24)


def sometimes(response, row):
    return response == f"It is {row['answer']}" or zlib.crc32(response.encode()) % 4 == 0


def fit(llama, model=None, **data):
    options = {"problems": PROBLEMS, "checker": sometimes, "max_new_tokens": 16, "pairs_per_step": 32} | data
    module = CGPOModule(llama, **model or {})
    run = cgpo_lightning.fit(module, CGPODataModule(llama, **options), tiny.make_trainer()).run
    return run, [pq.read_table(path).to_pylist() for path in run.all_pairs()]


@torch.no_grad()
def plain_search(model, prompt, is_right, tries, limit):
    """Every response that best-first search makes, by whole forward passes."""
    untried, responses = [(0.0, [])], []
    while len(responses) < tries and not (responses and is_right(responses[-1])):
        cost, ids = untried.pop(untried.index(min(untried)))
        while len(ids) < limit and not set(ids[-1:]) & set(tiny.STOP_IDS):
            values, tokens = (x.tolist() for x in model(torch.tensor([prompt + ids])).logits[0, -1].topk(4))
            untried += [(cost + values[0] - values[n], [*ids, tokens[n]]) for n in (1, 2, 3)]
            ids = [*ids, tokens[0]]
        responses.append(ids)
    return responses


def test_the_search_makes_the_responses_of_a_plain_best_first_search(llama):
    data = CGPODataModule(llama, problems=PROBLEMS[:10], checker=sometimes, max_new_tokens=16)
    summary = data.build("rows.jsonl", "samples.jsonl", dtype=torch.float32)
    model, responder, found = tiny.plain_model(llama), data.corpus.responder(tiny.FP32), []
    for row in PROBLEMS[:10]:
        [prompt] = responder.prompt_ids([Problem(row["question"])])

        def is_right(ids, prompt=prompt, row=row):
            text = responder.continuation_text(prompt, ids)
            return ids[-1] in tiny.STOP_IDS and bool(text) and sometimes(text, row)

        expected = plain_search(model, prompt.tolist(), is_right, tries=6, limit=16)
        made = [one["response_ids"] for one in tiny.read_jsonl("samples.jsonl") if one["question"] == row["question"]]
        assert made == expected
        found += filter(is_right, expected)
    assert sorted(row["chosen_ids"] for row in tiny.read_jsonl("rows.jsonl")) == sorted(found) != []
    assert not any(data.build("again.jsonl", dtype=torch.float32).computed.values()) and summary.generated_tokens


@pytest.mark.parametrize("forks", [True, False])
def test_solutions_come_first_finds_are_used_again_and_the_budget_holds(llama, capsys, forks):
    solved = [row | {"Solution": f"It is {row['answer']}"} for row in PROBLEMS[:5]]
    problems = [*solved, PROBLEMS[5] | {"Solution": "It is no"}, *PROBLEMS[6:]]
    run, rounds = fit(llama, problems=problems, validation_problems=solved[4:], budget=900, recipe=Search(forks))
    summaries = list(map(read_summary, run.all_pairs()))
    assert sorted(row["chosen"] for row in rounds[0]) == [f"It is {n}" for n in range(4)]
    assert summaries[0].dropped == {"held out for validation or testing": 1, "solutions that are graded wrong": 1}
    tokens = [summary.generated_tokens for summary in summaries]
    assert tokens[0] == tokens[-1] == 0 and 850 < sum(tokens) <= 900 and len(rounds) == 8
    uses = Counter(row["question"] for rows in rounds for row in rows)
    assert min(uses.values()) >= 3 and len(uses) > 4 and solved[4]["question"] not in uses
    assert "are not used: solution" not in capsys.readouterr().out.partition("validation_problems")[0]


@pytest.mark.parametrize(
    ("row", "solution"),
    [
        ({"choices": ["red", "green"], "answer": "green"}, "B. green"),
        ({"answer": '{"time": "5 pm"}'}, '{"time": "5 pm"}'),
        ({"answer": "refund"}, "refund"),
        ({"solution": "No answer checks this</s>"}, "No answer checks this</s>"),
    ],
)
def test_a_gold_that_is_a_response_is_trained_on_and_nothing_is_generated(llama, row, solution):
    summary = CGPODataModule(llama, problems=[{"question": "Which?"} | row]).build("rows.jsonl")
    [made] = tiny.read_jsonl("rows.jsonl")
    assert (made["chosen"], summary.generated_tokens) == (solution, 0)
    assert [token for token in made["chosen_ids"] if token in (tiny.EOS, tiny.END_OF_TURN)] == [tiny.END_OF_TURN]


@pytest.mark.parametrize(
    ("answers", "are_labels"),
    [
        (["C++", "C#", "Java", "P1", "LABEL_0", "en-US", "2fa_issue", "운동", "billing, refund"] * 5, True),
        ([f"P{n}" for n in range(20)], False),
        (["0", "1", "2"] * 9, False),
        (["2x", "x^2", "\\pi", "3/4"] * 9, False),
        (["x"] * 6 + ["7"] * 9, False),
    ],
)
def test_the_few_names_that_most_answers_share_are_labels_however_they_are_spelled(llama, answers, are_labels):
    problems = [Problem(f"Which is {n}?", {"answer": answer}) for n, answer in enumerate(answers)]
    assert [*map(GivenSolutions(problems).of, problems)] == [answer if are_labels else None for answer in answers]
    if are_labels:
        rows = [{"question": problem.question, "answer": problem.answer} for problem in problems]
        assert not CGPODataModule(llama, problems=rows).build("rows.jsonl").generated_tokens
        assert sorted(row["chosen"] for row in tiny.read_jsonl("rows.jsonl")) == sorted(answers)


@pytest.mark.parametrize(("numbers", "solutions"), [(18, ["C", "yes"]), (19, [])])
def test_rare_words_among_computed_results_are_searched_like_the_rest(llama, numbers, solutions):
    rows = [{"question": "Is 91 odd?", "answer": "yes"}, {"question": "Which is larger?", "answer": "(C)"}]
    rows += [PROBLEMS[0] | {"solution": "0"}, *PROBLEMS[1:numbers]]
    CGPODataModule(llama, problems=rows, max_new_tokens=1).build("rows.jsonl")
    assert sorted(row["chosen"] for row in tiny.read_jsonl("rows.jsonl")) == ["0", *solutions]


def test_where_most_rows_have_solutions_the_loss_is_a_plain_mean_over_their_tokens(llama):
    answers = ["{}", '{"time": "5 pm", "people": "a party of nine"}', "refund"]
    problems = [{"question": f"Which is {n}?", "answer": answer} for n, answer in enumerate(answers)]
    run, [rows] = fit(llama, problems=problems, checker=None, rounds=1)
    plain = tiny.plain_model(llama)
    total = sum(tiny.plain_logprob(plain, row["prefix_ids"], row["chosen_ids"]).item() for row in rows)
    tokens = sum(len(row["chosen_ids"]) for row in rows)
    assert tiny.metric(run.folder, "train/loss")[0] == pytest.approx(-total / tokens, rel=1e-4)


def test_every_different_solution_of_a_repeated_problem_is_trained_on(llama):
    given = [[None, "It is 0"], ["It is 9", "It is 1"], ["It is 2", "So 2", "It is 2", "Then 2"]]
    problems = [PROBLEMS[n] | {"solution": text} for n, texts in enumerate(given) for text in texts]
    run, rounds = fit(llama, problems=problems, checker=None, rounds=2)
    for rows in rounds:
        assert sorted(row["chosen"] for row in rows) == ["It is 0", "It is 1", "It is 2", "So 2", "Then 2"]
    summary = read_summary(run.all_pairs()[0])
    assert summary.dropped == {"solutions that are graded wrong": 1, "repeats of a problem that add no solution": 3}
    assert not summary.generated_tokens


def test_a_start_in_text_is_encoded_after_its_ids_and_a_small_budget_is_spent_on_whole_responses(llama):
    class Continued(Recipe):
        def explore(self, prompt):
            first = yield Start(text="It is")
            assert "".join(first.pieces).strip().startswith("It is")
            yield Start(first.ids[: first.given], priority=-1, text=" 12")

        def grow(self, tools):
            found = list(tools.explore(self.explore, tools.prompts, budget=200))
            made.extend(
                tools.responder.continuation_text(p.ids, r.ids[: r.given]) for p, responses in found for r in responses
            )
            spent.append(sum(len(r.ids) - r.given for _, responses in found for r in responses))
            yield tools.tree(found[0][0], {(5,): True})

    made, spent = [], []
    data = CGPODataModule(llama, problems=tiny.make_problems(100), recipe=Continued(), max_new_tokens=24)
    assert data.build("rows.jsonl").generated_tokens == 200 and spent[0] > 150
    assert set(made) == {"It is", "It is 12"}


def test_a_bare_number_is_no_solution_and_a_named_column_must_exist(llama):
    with pytest.raises(CGPOError, match="No pairs are left"):
        CGPODataModule(llama, problems=PROBLEMS[:2], max_new_tokens=2).build("rows.jsonl")
    with pytest.raises(CGPOError, match="solution_column=steps is empty in every row"):
        CGPODataModule(llama, problems=PROBLEMS, solution_column="steps").build("rows.jsonl")


def test_a_response_that_scores_above_the_first_try_is_kept_with_its_score_as_its_weight(llama):
    def partly(response, _):
        return zlib.crc32(response.encode()) % 10 / 10

    CGPODataModule(llama, problems=PROBLEMS, checker=partly, max_new_tokens=30).build("rows.jsonl")
    rows = tiny.read_jsonl("rows.jsonl")
    assert rows and all(row["branch_weights"] == pytest.approx([partly(row["chosen"], None)]) for row in rows)


def test_an_outage_of_the_checker_is_not_cached_as_wrong_answers(llama):
    def build():
        def judge(response, row):
            return None if Path("outage").exists() and len(response) % 2 else sometimes(response, row)

        return CGPODataModule(llama, problems=PROBLEMS, checker=judge, max_new_tokens=30).build("rows.jsonl")

    Path("outage").touch()
    during = build()
    Path("outage").unlink()
    assert build().kept > during.kept and build().computed["search"] == 0


def test_a_round_that_does_harm_halves_the_rate(llama, monkeypatch):
    monkeypatch.setattr(state, "did_harm", lambda _, step: step == 1)
    labelled = [row | {"answer": "yes"} for row in PROBLEMS]
    constant = {"learning_rate": 1e-3, "schedule": "constant", "warmup_ratio": 0}
    run, _ = fit(llama, constant, problems=labelled, checker=None, rounds=3, pairs_per_step=256)
    assert tiny.metric(run.folder, "train/learning_rate") == [1e-3, 1e-3, 5e-4]


def test_the_plan_spends_the_budget_and_an_option_of_another_recipe_is_refused(llama, capsys):
    options = [f"--model.policy={llama}", "--data.problems=arithmetic:100", "--data.budget=5000"]
    main(["plan", *options, "--output=plan.json"])
    assert json.loads(Path("plan.json").read_text())["stages"][0]["tokens"] == pytest.approx(5000)
    with pytest.raises(SystemExit):
        main(["fit", *options, "--data.candidates=2"])
    assert "Search does not read data.candidates" in capsys.readouterr().err


@pytest.mark.parametrize("solution", [None, "It is 0"])
def test_corrections_add_working_only_where_no_solution_shows_a_style(llama, monkeypatch, solution):
    seen, call = set(), BestFirst.__call__
    monkeypatch.setattr(BestFirst, "__call__", lambda self, prompt: seen.add(self.adds_working) or call(self, prompt))
    problems = [PROBLEMS[0] | {"solution": solution}, *PROBLEMS[1:4]]
    data = CGPODataModule(llama, problems=problems, checker=sometimes, max_new_tokens=16, rounds=1)
    data.build("rows.jsonl", dtype=torch.float32)
    assert seen == {solution is None}
