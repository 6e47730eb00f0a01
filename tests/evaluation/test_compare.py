import re
from xml.etree import ElementTree

import pytest
import tiny

from cgpo_lightning.errors import CGPOError
from cgpo_lightning.evaluation.compare import compare
from cgpo_lightning.storage.tables import write_jsonl


def results(path, right, problems=range(20), **columns):
    write_jsonl(path, [{"question": f"q{n}", "correct": n < right, **columns} for n in problems])
    return str(path)


def run(folder, config):
    folder.mkdir()
    (folder / "config.yaml").write_text(config)
    return str(folder / "model")


def test_table_pairs_by_problem_whatever_the_row_order(tmp_path, capsys):
    base = results(tmp_path / "base.jsonl", 10)
    others = [results(tmp_path / "a|b_<i>.jsonl", 16, reversed(range(20))), results(tmp_path / "dpo.jsonl", 2)]
    compare(base, others, markdown=str(tmp_path / "table.md"))
    printed = capsys.readouterr().out
    _, first, better, worse = (re.split(r"\s{2,}", line) for line in printed.splitlines()[:4])
    assert first == ["base", "50.0", "27.2 to 72.8", "base"]
    assert (better[1], better[3], better[5]) == ("80.0", "+30.0", f"{2 / 2**6:.3f}")
    assert (worse[1], worse[3], worse[5]) == ("10.0", "-40.0", f"{2 / 2**8:.3f}")
    assert re.findall(r"(\S+) is significantly worse", printed) == ["dpo"]
    assert "Warning" not in printed
    assert f"| a\\|b\\_\\<i\\> | {' | '.join(better[1:])} |" in (tmp_path / "table.md").read_text().splitlines()


def test_files_of_one_name_are_told_apart_and_cut_offs_shown(tmp_path, capsys):
    base, other = (results(tmp_path / name / "results.jsonl", 5, cut_off=name == "b") for name in "ab")
    compare(base, [other])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:3]]
    assert [(row[0], row[-1]) for row in rows] == [(base, "0"), (other, "20")]


def test_different_problems_are_refused(tmp_path):
    base, other = results(tmp_path / "base.jsonl", 5), results(tmp_path / "other.jsonl", 5, range(1, 21))
    with pytest.raises(CGPOError, match=r"other.jsonl hold different problems \(20 and 20, of which 19"):
        compare(base, [other])


def test_ungraded_file_is_refused(tmp_path):
    write_jsonl(tmp_path / "raw.jsonl", [{"question": "q0", "response": "4"}])
    with pytest.raises(CGPOError, match=r"raw.jsonl, line 1: no verdict.*cgpo grade"):
        compare(results(tmp_path / "base.jsonl", 5), [str(tmp_path / "raw.jsonl")])


def test_template_mismatch_is_reported_in_both_outputs(tmp_path, capsys):
    base = results(tmp_path / "base.jsonl", 5, template="chat")
    others = [results(tmp_path / f"{name}.jsonl", 5, template=name) for name in ("chat", "alpaca")]
    compare(base, others, markdown=str(tmp_path / "table.md"))
    for text in (capsys.readouterr().out, (tmp_path / "table.md").read_text()):
        assert re.findall(r"Warning: (\w+) .*'alpaca'.*'chat'", text) == ["alpaca"]


def plotted(base, others, option, path):
    compare(base, others, plot=str(path), option=option)
    svg = ElementTree.parse(path).getroot()
    runs = [
        (group.findtext("{*}title").partition(" (")[0], *(float(group.find("{*}circle").get(a)) for a in ("cx", "cy")))
        for group in svg.findall("{*}g[@class='run']")
    ]
    base_line = svg.findall("{*}g[@class='base']/{*}path")[-1].get("d")
    return runs, float(re.search(r" ([\d.]+)H", base_line)[1])


def test_plot_shows_every_run_in_numeric_order(tmp_path):
    others = []
    for name, value, right in [("a", 10, 16), ("b", 2, 10), ("c", 2, 13)]:
        model = run(tmp_path / name, f"data: {{candidates: {value}}}")
        inside = name == "c"  # a run's own results name no export
        path = tmp_path / name / "accuracy" / "after.jsonl" if inside else tmp_path / f"{name}.jsonl"
        others.append(results(path, right, model="some/policy" if inside else model))
    runs, base_y = plotted(results(tmp_path / "base.jsonl", 10), others, "data.candidates", tmp_path / "plot.svg")
    titles, xs, ys = zip(*runs, strict=True)
    assert titles == ("2: 50.0%", "2: 65.0%", "10: 80.0%")
    assert xs[0] < xs[1] < xs[2]
    assert base_y == ys[0] > ys[1] == pytest.approx((ys[0] + ys[2]) / 2, abs=0.1)


@pytest.mark.parametrize(
    ("option", "label"), [("data.reward", "RolloutReward"), ("data.reward.rollouts", "4"), ("data.template", "<b>&")]
)
def test_plot_reads_classes_their_arguments_and_text(option, label, tmp_path):
    config = "data: {template: <b>&, reward: {class_path: rewards.RolloutReward, init_args: {rollouts: 4}}}"
    other = results(tmp_path / "other.jsonl", 20, model=run(tmp_path / "run", config))
    runs, _ = plotted(results(tmp_path / "base.jsonl", 0), [other], option, tmp_path / "plot.svg")
    assert [title for title, _, _ in runs] == [f"{label}: 100.0%"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"plot": "p.svg"}, "go together"),
        ({"plot": "p.png", "option": "data.seed"}, "must end in .svg"),
        ({"markdown": "base.jsonl"}, "must end in .md"),
        ({"plot": "p.svg", "option": "data.sed"}, "no `sed` there. It has: seed"),
        ({"plot": "p.svg", "option": "data"}, "is a section"),
    ],
)
def test_bad_options_are_refused(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    other = results(tmp_path / "other.jsonl", 5, model=run(tmp_path / "run", "data: {seed: 1}"))
    with pytest.raises(CGPOError, match=message):
        compare(results(tmp_path / "base.jsonl", 5), [other], **options)


def test_plot_needs_the_run(tmp_path):
    base, other = (results(tmp_path / "results" / f"{name}.jsonl", 5, model="some/policy") for name in "ab")
    with pytest.raises(CGPOError, match=r"b.jsonl: no run folder found for its model \(some/policy\)"):
        compare(base, [other], plot=str(tmp_path / "p.svg"), option="data.seed")


@pytest.mark.parametrize("cut_off", [False, True])
def test_a_gain_on_responses_that_had_been_cut_off_is_called_into_question(tmp_path, capsys, cut_off):
    paths = []
    for name, right in (("base", 4), ("other", 16)):
        rows = [{"problem_id": n, "correct": n < right, "cut_off": cut_off and right <= n < 12} for n in range(20)]
        paths.append(tiny.write_jsonl(tmp_path / f"{name}.jsonl", rows))
    compare(paths[0], paths[1:])
    text = capsys.readouterr().out
    assert "other: Accuracy rose" in text and ("On 8 of the 12 problems that improved" in text) == cut_off
