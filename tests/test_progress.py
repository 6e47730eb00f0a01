import sys

from cgpo_lightning import progress


def test_a_file_gets_plain_lines_with_the_time_left_and_a_terminal_gets_a_bar(monkeypatch, capsys):
    clock = iter([0, 10, 40, 50])
    monkeypatch.setattr(progress, "_outline", ["samples", "training"])
    with monkeypatch.context() as patch:
        patch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
        with progress.Progress("training", 12, initial=2) as bar:
            for _ in range(3):
                bar.update(1, "loss 0.5")
    lines = "Stage 2 of 2: train\nStage 2 of 2: train, 4 of 12, about 3 min left, loss 0.5\n"
    assert capsys.readouterr() == (lines, "")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with progress.Progress("samples", 3) as bar:
        bar.update(3)
    out, bars = capsys.readouterr()
    assert not out and "\rStage 1 of 2: sample responses" in bars and "3/3" in bars
