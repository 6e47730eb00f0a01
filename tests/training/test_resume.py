import resource
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from cgpo_lightning import CGPOError, RunCheckpoint
from cgpo_lightning.cli import main

PAIRS = tiny.make_pairs(8)
COSINE = {"schedule": "cosine", "warmup_ratio": 0.1}


@pytest.mark.parametrize("saver", ["ours", "lightning, by step", "lightning, by epoch"])
@pytest.mark.parametrize("limits", [{"max_epochs": 3}, {"max_steps": 8, "val_check_interval": 2}], ids=str)
def test_resuming_from_any_step_ends_as_an_unbroken_run(llama, saver, limits):
    # Resuming in mid-epoch must not replay data.
    def fit(callbacks, **more):
        data = {"pairs_per_step": 2, "validation_fraction": 0.25}
        return tiny.fit(llama, PAIRS, COSINE, data, callbacks=callbacks, enable_checkpointing=True, **limits, **more)

    every = {"every_n_train_steps": 1} if "step" in saver else {}
    callback = (
        RunCheckpoint(1, keep=99) if saver == "ours" else ModelCheckpoint(filename="{step}", save_top_k=-1, **every)
    )
    unbroken = fit([callback])
    losses, paths = (
        tiny.metric(unbroken, "train/loss"),
        list(unbroken.trainer.datamodule.run.checkpoints.glob("*.ckpt")),
    )
    assert len(losses) == limits.get("max_steps", 9) and len(paths) >= 3
    for path in paths:
        resumed = fit([RunCheckpoint(99)], ckpt_path=path)
        assert tiny.metric(resumed, "train/loss") == losses[int(path.stem[5:]) :]
        assert tiny.relative_error(tiny.weights(resumed), tiny.weights(unbroken)) == 0


def test_a_failed_save_leaves_the_previous_checkpoint_whole_and_says_why(llama):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk(trainer, *_):
        if trainer.global_step == 2:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))

    options = {"max_steps": 3, "enable_checkpointing": True}
    try:
        with pytest.raises(CGPOError, match=r"step-2\.ckpt .*GiB free\. Earlier checkpoints are whole"):
            tiny.fit(
                llama,
                PAIRS,
                callbacks=[RunCheckpoint(keep=1), LambdaCallback(on_train_batch_end=fill_the_disk)],
                **options,
            )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    [left] = Path("runs").glob("*/checkpoints/*")
    resumed, unbroken = (tiny.fit(llama, PAIRS, ckpt_path=path, **options) for path in (left, None))
    assert left.name == "step-1.ckpt" and tiny.relative_error(tiny.weights(resumed), tiny.weights(unbroken)) == 0


def test_lightnings_checkpoint_callback_can_keep_the_most_accurate_step(llama, monkeypatch):
    scores = iter([0.1, 0.2, 0.9, 0.3])
    monkeypatch.setattr("cgpo_lightning.runs.accuracy.measure", lambda *_: {"val/accuracy": next(scores, 0.3)})
    best = ModelCheckpoint(monitor="val/accuracy", mode="max", filename="best-{step}")
    data = {"validation_problems": "arithmetic:2"}
    module = tiny.fit(llama, PAIRS, None, data, max_epochs=3, callbacks=[best], enable_checkpointing=True)
    assert [path.name for path in module.trainer.datamodule.run.checkpoints.iterdir()] == ["best-step=2.ckpt"]


def test_a_checkpoint_never_replaces_a_folder_of_other_things(llama):
    with pytest.raises(CGPOError, match="other content"):
        tiny.fit(llama, PAIRS, max_steps=1).trainer.save_checkpoint("runs")


def command(folder, root, *more):
    data = [
        "--data.problems=arithmetic:6",
        "--data.reward=LogitsReward",
        "--data.max_new_tokens=8",
        "--data.pairs_per_step=2",
    ]
    trainer = [f"--trainer.default_root_dir={root}", "--trainer.max_epochs=3", "--trainer.callbacks+=plugins.Interrupt"]
    model = [f"--model.policy={folder}", "--model.learning_rate=1e-3", "--trainer.precision=32-true"]
    return ["fit", *model, *data, *trainer, "--ckpt_path=last", *more]


def test_a_run_that_is_stopped_again_and_again_ends_as_an_unbroken_one(llama, capsys):
    main(command(llama, "unbroken"))
    assert "starting afresh" in capsys.readouterr().out
    for interrupt, code, newest in [
        ("SIGTERM 2 step 0", 143, 2),  # mid-epoch
        ("SIGKILL 5 step 0", -signal.SIGKILL, 3),  # mid-epoch, so back to an epoch's end
        ("SIGKILL 6 saving 0", -signal.SIGKILL, 3),
        ("SIGTERM 6 step 0", 143, 6),  # at an epoch's end
    ]:
        shutil.rmtree("cache")
        tiny.finish(tiny.start("-m", "cgpo_lightning", *command(llama, "broken"), env={"INTERRUPT": interrupt}), code)
        assert max(Path("broken").glob("*/checkpoints/step-*")).name == f"step-{newest}.ckpt"
    Path("broken").rename("moved")
    for _ in range(2):  # the second time, a requeue finds the run finished
        main(command(llama, "moved"))
        [[resumed], [unbroken]] = (list(Path(root).iterdir()) for root in ("moved", "unbroken"))
        assert tiny.relative_error(tiny.saved_weights(resumed / "model"), tiny.saved_weights(unbroken / "model")) == 0
        assert tiny.metric(resumed, "train/loss") == tiny.metric(unbroken, "train/loss")
    assert sorted(path.name for path in (resumed / "checkpoints").iterdir()) == ["step-6.ckpt", "step-9.ckpt"]
    assert not list(Path("cache").glob("*/samples-*"))


def test_slurms_warning_signal_saves_and_requeues(llama, monkeypatch):
    calls = []
    monkeypatch.setenv("INTERRUPT", "SIGUSR1 1 step 0")
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    monkeypatch.setattr(
        "cgpo_lightning.stopping.subprocess", SimpleNamespace(run=lambda words, **_: calls.append(words))
    )
    with pytest.raises(SystemExit, match="143"):
        main(command(llama, "runs"))
    assert calls == [["scontrol", "requeue", "77"]] and list(Path("runs").glob("*/checkpoints/step-1.ckpt"))


def test_a_changed_option_is_refused_by_name_and_last_takes_it_for_another_run(llama, capsys):
    # An option given on resuming must not be ignored.
    main(command(llama, "runs"))
    checkpoint = max(Path("runs").glob("*/checkpoints/*"))
    for option in ("model.beta=0.9", "data.pairs_per_step=3", "trainer.max_epochs=5", "seed_everything=1"):
        with pytest.raises(SystemExit):
            main(command(llama, "runs", f"--ckpt_path={checkpoint}", f"--{option}"))
        assert f"{option.partition('=')[0]} was" in capsys.readouterr().err
    main(command(llama, "runs", "--model.beta=0.9"))
    assert "starting afresh" in capsys.readouterr().out and len(list(Path("runs").iterdir())) == 2
