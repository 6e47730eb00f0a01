"""What a Lightning user does by habit works, or is refused by name before any work."""

import json
import math
from pathlib import Path

import datasets
import pytest
import tiny
import torch
import yaml
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, LearningRateMonitor, WeightAveraging
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import AsyncCheckpointIO
from lightning.pytorch.tuner import Tuner
from plugins import IPO, ByToken, WithOwnParameter, first_and_last

import cgpo_lightning
from cgpo_lightning import CGPODataModule, CGPOError, CGPOModule, RunCheckpoint, method
from cgpo_lightning.cli import main
from cgpo_lightning.models.source import ModelSource
from cgpo_lightning.rewards import LogitsReward

pytestmark = pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
PAIRS = tiny.make_pairs(7)
SPLIT = {"token_budget": 60}  # several micro-batches a step
BUILT = {"problems": "arithmetic:6", "reward": LogitsReward(), "max_new_tokens": 10}
LN_2 = pytest.approx(math.log(2), abs=0.01)


@pytest.fixture(scope="module")
def policy(models):
    return models("llama", initializer_range=0.05)


@pytest.fixture
def fit(policy, precision):
    def run(kind=CGPOModule, model=None, data=None, **trainer):
        trainer = {"max_steps": 3, "precision": precision} | trainer
        return tiny.fit(
            policy, None if data and "problems" in data else PAIRS, SPLIT | (model or {}), data, kind=kind, **trainer
        )

    return run


@pytest.fixture
def start(policy):
    return tiny.named_weights(tiny.plain_model(policy))


@pytest.fixture
def tolerance(precision):
    return 1e-4 if precision == "32-true" else 0.03


def saving(**options):
    return {
        "enable_checkpointing": True,
        "callbacks": [RunCheckpoint(1, keep=9), *options.pop("callbacks", ())],
    } | options


def checkpoint(module, step):
    return module.trainer.datamodule.run.checkpoint(step)


def test_an_own_optimizer_updates_the_real_parameters_by_their_gradients(fit, policy, start, tolerance):
    class WithSGD(CGPOModule):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.5)

    def look(trainer, module, optimizer):
        weights = optimizer.param_groups[0]["params"]
        assert all(w.dtype == w.grad.dtype == torch.float32 and w.isfinite().all() for w in weights)

    seen = tiny.Gradients()
    module = fit(WithSGD, max_steps=1, callbacks=[seen, LambdaCallback(on_before_optimizer_step=look)])
    gradients = tiny.plain_dpo(policy, PAIRS, steps=1)[1][0]
    assert tiny.relative_error(seen.steps[0], gradients) < tolerance
    expected = {name: start[name] - 0.5 * gradient for name, gradient in gradients.items()}
    assert tiny.relative_error(tiny.weights(module), expected, start) < tolerance


def test_an_own_scheduler_sets_the_rate_and_resumes(fit):
    class Halving(CGPOModule):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.5, momentum=0.9)
            return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), "interval": "step"}]

    module = fit(Halving, **saving())
    resumed = fit(Halving, ckpt_path=checkpoint(module, 1))
    assert tiny.metric(module, "train/learning_rate") == [0.5, 0.25, 0.125]
    assert tiny.relative_error(tiny.weights(resumed), tiny.weights(module)) == 0


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_step_can_be_scaled_and_added_to(fit, start, checkpointing):
    class Penalized(CGPOModule):
        def training_step(self, step, batch_idx):
            inputs = self.model.continuations([[5, 6]], [[7, 8]])
            unused = 0 * self.model.branch_logprobs(inputs).sum()  # its backward pass comes after the step's
            return 3 * super().training_step(step, batch_idx) + self.model.hf.model.norm.weight.square().sum() + unused

    stock, penalized = tiny.Gradients(), tiny.Gradients()
    fit(max_steps=1, callbacks=[stock])
    fit(Penalized, {"activation_checkpointing": checkpointing}, max_steps=1, callbacks=[penalized])
    expected = {name: 3 * gradient for name, gradient in stock.steps[0].items()}
    expected["model.norm.weight"] += 2 * start["model.norm.weight"]
    torch.testing.assert_close(penalized.steps[0], expected)


def test_a_hook_on_a_parameter_sees_each_steps_gradient_once(fit):
    calls, seen = [], tiny.Gradients()
    hook = LambdaCallback(
        on_train_start=lambda _, m: m.model.hf.model.norm.weight.register_hook(lambda g: calls.append(g.clone()))
    )
    fit(callbacks=[hook, seen])
    torch.testing.assert_close(calls, [step["model.norm.weight"] for step in seen.steps])


def test_own_parameters_are_trained_saved_and_resumed(fit):
    module = fit(WithOwnParameter, **saving())
    assert module.scale.item() == pytest.approx(1 - 3e-3, abs=1e-4)
    assert module.offset.tolist() == pytest.approx([3e-3] * 2, abs=1e-4)
    torch.testing.assert_close(
        fit(WithOwnParameter, ckpt_path=checkpoint(module, 1)).state_dict(), module.state_dict(), atol=0, rtol=0
    )
    with pytest.raises(CGPOError, match="differ in the weight module/offset"):
        CGPOModule.load_from_checkpoint(checkpoint(module, 1))


def test_the_logger_gets_the_options_and_each_steps_own_rate(fit):
    logger, cosine = CSVLogger("logs"), {"schedule": "cosine", "warmup_ratio": 0.3, "beta": 0.25}
    module = fit(model=cosine, max_steps=5, logger=logger, log_every_n_steps=1, callbacks=[LearningRateMonitor()])
    rates = tiny.metric(module, "train/learning_rate")
    assert tiny.metric(logger.log_dir, "lr-AdamW/pg1") == rates and rates[:3] == pytest.approx([0, 5e-4, 1e-3])
    logged = yaml.safe_load(Path(logger.log_dir, "hparams.yaml").read_text())
    assert (logged["beta"], logged["nll_weight"], logged["data.temperature"]) == (0.25, 0, 0.7)
    assert module.hparams.beta == 0.25 and module.trainer.datamodule.hparams.pairs_per_step == 128


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}], ids=str)
def test_load_from_checkpoint_gives_the_options_the_weights_and_the_export(fit, policy, precision, options):
    module = fit(IPO, {"target": 0.25} | options, **saving())
    loaded = IPO.load_from_checkpoint(checkpoint(module, 3), beta=0.2)
    assert loaded.hparams == module.hparams | {"beta": 0.2} and loaded.hparams.target == 0.25
    torch.testing.assert_close(loaded.state_dict(), module.state_dict(), atol=0, rtol=0)
    module.export("live")
    loaded.export("loaded")
    assert tiny.relative_error(tiny.saved_weights("loaded"), tiny.saved_weights("live")) == 0

    def validate(one, precision):
        data = CGPODataModule(policy, pairs=PAIRS)
        return tiny.make_trainer(precision=precision).validate(one, datamodule=data, verbose=False)[0]["val/loss"]

    assert validate(loaded, precision) == validate(module, precision) < 0.25**2
    other = "32-true" if precision == "bf16-mixed" else "bf16-mixed"
    assert validate(loaded, other) == pytest.approx(validate(module, precision), abs=0.005)


def test_weight_averaging_is_what_is_exported_and_it_resumes(fit, precision):
    steps = []
    watch = LambdaCallback(on_train_batch_end=lambda _, module, *__: steps.append(tiny.weights(module)))
    module = fit(**saving(callbacks=[watch, WeightAveraging()]))
    mean = {name: sum(step[name] for step in steps) / 3 for name in steps[0]}
    torch.testing.assert_close(tiny.weights(module), mean)
    module.export("model")
    exported = tiny.saved_weights("model")
    tiny.assert_is_rounded(exported, tiny.weights(module))
    resumed = fit(callbacks=[WeightAveraging()], ckpt_path=checkpoint(module, 2))
    assert tiny.relative_error(tiny.weights(resumed), tiny.weights(module)) == 0


def test_the_tuner_finds_a_rate_and_leaves_the_weights_as_they_were(fit, policy, start, precision):
    module, data = CGPOModule(policy, schedule="constant", warmup_ratio=0, **SPLIT), CGPODataModule(policy, pairs=PAIRS)
    trainer = tiny.make_trainer(max_epochs=20, precision=precision)
    found = Tuner(trainer).lr_find(module, datamodule=data, num_training=20, early_stop_threshold=None)
    assert module.options.learning_rate == found.suggestion() != 5e-7
    assert tiny.relative_error(tiny.weights(module), start) == 0
    trainer.fit(module, datamodule=data)
    fresh = fit(model={"learning_rate": found.suggestion()}, max_steps=20)
    assert tiny.metric(module, "train/loss") == tiny.metric(fresh, "train/loss")


def test_early_stopping_watches_the_validation_loss(fit):
    stop = EarlyStopping("val/loss", patience=1, min_delta=1)
    assert fit(data={"validation_fraction": 0.3}, max_steps=9, callbacks=[stop]).trainer.global_step == 2


def test_a_notebook_strategy_is_refused_before_any_work(policy, precision):
    script = f"import tiny; tiny.fit({policy!r}, [], strategy='ddp_notebook', devices=2, precision={precision!r})"
    assert "CGPOError: trainer.strategy=ddp_notebook" in tiny.finish(tiny.start("-c", script, cold=True), code=1)
    assert not Path("runs").exists()


class Manual(CGPOModule):
    automatic_optimization = False


class NoCallbacks(CGPOModule):
    def configure_callbacks(self):
        return []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": Manual}, "automatic_optimization=False"),
        ({"kind": NoCallbacks}, r"super\(\).configure_callbacks"),
        ({"plugins": [AsyncCheckpointIO()]}, "AsyncCheckpointIO"),
    ],
)
def test_other_habits_are_refused_before_any_work(fit, monkeypatch, options, message):
    monkeypatch.setattr(ModelSource, "load", lambda *_, **__: pytest.fail("weights were loaded"))
    with pytest.raises(CGPOError, match=message):
        fit(data=BUILT, **options)


def test_a_loss_that_is_already_a_mean_is_refused(fit):
    class Mean(CGPOModule):
        def loss(self, branches):
            return super().loss(branches).mean()

    with pytest.raises(CGPOError, match="one value for each prefix"):
        fit(Mean)


@pytest.mark.parametrize("editor", ["subclass", "callback"])
def test_edited_starting_weights_are_their_own_reference_and_no_other_runs(fit, policy, precision, start, editor):
    def edit(module):
        weight = module.model.hf.model.norm.weight.requires_grad_(False)
        weight.mul_(8)

    class Edited(CGPOModule):
        def configure_model(self):
            super().configure_model()
            edit(self)

    options = (
        {"kind": Edited} if editor == "subclass" else {"callbacks": [LambdaCallback(on_fit_start=lambda _, m: edit(m))]}
    )
    modules = [fit(**options), fit(), fit(**options)]
    assert [tiny.metric(module, "train/loss")[0] for module in modules] == [LN_2] * 3
    stock = CGPOModule(policy)
    tiny.make_trainer(max_steps=1, precision=precision).fit(stock, datamodule=modules[2].trainer.datamodule)
    assert tiny.metric(stock, "train/loss") == [LN_2]
    modules[0].export("model")
    assert torch.equal(tiny.saved_weights("model")["model.norm.weight"].float(), 8 * start["model.norm.weight"])
    with pytest.raises(CGPOError, match="edited after loading"):
        fit(model={"reference": "resident"}, **options)


def test_a_trainer_can_fit_again_and_validate(fit, precision):
    module = fit(max_steps=-1, max_epochs=2)
    trainer, losses = module.trainer, tiny.metric(module, "train/loss")
    data, first = trainer.datamodule, trainer.datamodule.run.folder
    trainer.fit(module, datamodule=data)
    assert tiny.metric(module, "train/loss") == losses
    trainer.fit_loop.max_epochs = 3
    trainer.fit(module, datamodule=data)
    *earlier, last = tiny.metric(module, "train/loss")
    [metrics] = trainer.validate(module, datamodule=data, verbose=False)
    assert earlier == losses and metrics["val/loss"] < last < losses[-1]

    tiny.make_trainer(max_steps=1, precision=precision).fit(module, datamodule=data)
    assert data.run.folder != first and tiny.metric(first, "train/loss") == [*losses, last]
    assert tiny.metric(module, "train/loss") == pytest.approx([metrics["val/loss"]], abs=1e-6)


def test_a_trained_module_gets_no_pairs_from_the_untrained_weights(fit, policy, precision):
    module = fit()
    with pytest.raises(CGPOError, match=r"has been trained.*module.export"):
        tiny.make_trainer(max_steps=1, precision=precision).fit(module, datamodule=CGPODataModule(policy, **BUILT))
    assert not list(Path("cache").glob("*/samples-*"))


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("how", ["edited", "passed"])
@torch.no_grad()
def test_another_fork_rule_gets_its_own_forks_and_candidates(llama, monkeypatch, precision, how, warm):
    def build(**options):
        dtype = torch.float32 if precision == "32-true" else torch.bfloat16
        CGPODataModule(llama, **BUILT, shard_size=4, **options).build("pairs.jsonl", dtype=dtype)
        return tiny.read_jsonl("pairs.jsonl")

    if warm:
        build()
    if how == "edited":
        monkeypatch.setattr(method, "least_confident", first_and_last)
    pairs, plain = build(fork_rule=first_and_last if how == "passed" else None), tiny.plain_model(llama)
    responses = {pair["question"]: pair["response_ids"] for pair in pairs}
    assert [pair["fork"] for pair in pairs] == [n for ids in responses.values() for n in sorted({0, len(ids) - 1})]
    for pair in pairs:
        probabilities = (plain(torch.tensor([pair["prefix_ids"]])).logits[0, -1] / 0.7).softmax(-1)
        assert pair["prefix_ids"][pair["prompt_length"] :] == pair["response_ids"][: pair["fork"]]
        close = 1e-4 if precision == "32-true" else 0.15
        assert pair["candidate_probabilities"] == pytest.approx(
            probabilities[pair["candidate_ids"]].tolist(), abs=close
        )
        assert pair["candidate_probabilities"] == pytest.approx(probabilities.topk(8).values.tolist(), abs=close)


def command(policy, precision, *more):
    data = ["--data.problems=arithmetic:6", "--data.reward=LogitsReward", "--data.max_new_tokens=10"]
    return [
        "fit",
        f"--model.policy={policy}",
        *data,
        f"--trainer.precision={precision}",
        "--trainer.max_steps=2",
        *more,
    ]


@pytest.mark.parametrize(
    "options",
    [
        ["--model=plugins.IPO", "--model.target=2"],
        ["--model", "plugins.IPO", "--data", "plugins.OwnData", "--model.init_args.target", "2"],
        ["--config", json.dumps({"model": {"class_path": "plugins.IPO", "init_args": {"target": 2}}})],
    ],
    ids=["flag", "both", "config"],
)
def test_the_command_line_takes_a_subclass_and_a_fork_rule(policy, precision, capsys, options):
    main(command(policy, precision, "--model.beta=0.3", *options, "--data.fork_rule=plugins.first_and_last"))
    [run] = Path("runs").iterdir()
    assert (
        tiny.metric(run, "train/loss")[0] == pytest.approx(4, abs=0.02) and "kept         12" in capsys.readouterr().out
    )
    main(["fit", f"--config={run / 'config.yaml'}", "--ckpt_path=last"])
    assert "already finished" in capsys.readouterr().out
    assert json.loads((run / "model/cgpo.json").read_text())["recipe"]["model.beta"] == 0.3
    main(command(policy, precision, "--model.beta=0.3", "--data.fork_rule=plugins.first_and_last", "--ckpt_path=last"))
    assert "starting afresh" in capsys.readouterr().out


@pytest.mark.parametrize("wrap", [list, datasets.Dataset.from_list])
def test_python_runs_the_whole_pipeline_on_rows_in_memory(policy, precision, wrap):
    problems = tiny.make_problems(8)
    options = {"reward": ByToken(), "max_new_tokens": 6}
    data = CGPODataModule(policy, problems=wrap(problems[:6]), validation_problems=wrap(problems[6:]), **options)
    trainer = tiny.make_trainer(max_steps=2, precision=precision, **saving())
    result = cgpo_lightning.fit(CGPOModule(policy, learning_rate=1e-3), data, trainer, ckpt_path="last")
    assert result.outcome == json.loads(result.run.outcome.read_text()) and result.outcome["after"]["problems"] == 2
    assert "Accuracy before" in result.run.report.read_text() and "model.beta" in result.run.report.read_text()
    assert "## Result\n\n    Accuracy on" in (result.run.model / "README.md").read_text()
    from_file = CGPODataModule(policy, problems=tiny.write_jsonl("problems.jsonl", problems[:6]), **options)
    tiny.make_trainer(max_steps=1, precision=precision).fit(CGPOModule(policy), datamodule=from_file)
    assert from_file.store.digest == data.store.digest
    with pytest.raises(CGPOError, match="problems is a DatasetDict"):
        CGPODataModule(policy, problems=datasets.DatasetDict({"train": datasets.Dataset.from_list(problems)}))
