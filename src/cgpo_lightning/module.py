"""The policy, its frozen reference, and the step that moves one away from the other."""

import math
import time
import warnings
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from cgpo_lightning.datamodule import CGPODataModule, run_seed
from cgpo_lightning.errors import require
from cgpo_lightning.models.source import ModelSource, Placement
from cgpo_lightning.storage.cache import FORMAT_VERSION, cache_root, derive_seed, entry
from cgpo_lightning.training import accuracy, checkpoints, export, optimizers
from cgpo_lightning.training.loss import PAIR_METRICS, learning_rate, pair_metrics
from cgpo_lightning.training.options import ModelOptions
from cgpo_lightning.training.ranks import Ranks
from cgpo_lightning.training.reference import reference_scores
from cgpo_lightning.training.run import peak_memory_gib
from cgpo_lightning.training.steps import MicroBatch, Step, pack_step
from cgpo_lightning.training.strategy import CGPOStrategy, check_trainer, compute_dtype
from cgpo_lightning.training.weights import Weights, load_weights, whole

DEFAULT_EPOCHS = 4
_NO_EFFECT_ON_TRAINING = ("reference", "activation_checkpointing", "token_budget", "compile")


class CGPOModule(LightningModule):
    data: CGPODataModule
    weights: Weights

    def __init__(self, policy: str, **options: Any) -> None:
        """Trains a Hugging Face model on a CGPODataModule's pairs.

        Args:
            policy: The model to train: a hub id or a folder. The reference is this model as it starts.
        """
        super().__init__()
        self.source, self.options = ModelSource(str(policy)), ModelOptions(**options)
        self.strict_loading = False  # tensors are restored in `_start`, where every one of them is required
        self._resume: dict[str, Any] | None = None
        self._changed = False

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: Any) -> None:
        """The one moment before Lightning turns "no limit" into 1,000 epochs."""
        if trainer and trainer.max_epochs is None and trainer.max_steps == -1:
            trainer.fit_loop.max_epochs = DEFAULT_EPOCHS
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]

    # Set-up

    def check_setup(self) -> None:
        """Refuse what cannot work. The data module calls this before it builds anything."""
        trainer: Any = self.trainer
        options = self.options
        require(isinstance(trainer.datamodule, CGPODataModule), "CGPOModule needs datamodule=CGPODataModule(...).")
        check_trainer(trainer)
        self.data, self.ranks = trainer.datamodule, Ranks.of(trainer)
        self.sharded = isinstance(trainer.strategy, CGPOStrategy)
        self.placement = Placement(self.ranks.device, compute_dtype(trainer.precision))
        self.package = optimizers.optimizer_package(options, sharded=self.sharded)
        require(self.source.name == self.data.source.name, "Give CGPOModule and CGPODataModule the same policy.")
        require(not self.data.options.spread, "data.spread is for `build`. Run that first, then fit with data.pairs.")
        require(
            not (self.sharded and options.quantization),
            "model.quantization cannot be sharded: use trainer.strategy=ddp.",
        )
        require(
            not options.stochastic or self.placement.dtype == torch.bfloat16,
            f"model.optimizer={options.optimizer} needs trainer.precision=bf16-mixed.",
        )
        require(
            trainer.state.fn != "fit" or trainer.max_steps > 0 or trainer.max_epochs > 0,
            "The schedule needs an end: set trainer.max_epochs or trainer.max_steps above 0.",
        )

    def setup(self, stage: str) -> None:
        self.check_setup()
        self.trainer.strategy.checkpoint_io = checkpoints.ShardedCheckpointIO(self.ranks if self.sharded else None)
        self.trainer.validate_loop.inference_mode = False  # FSDP cannot gather into inference tensors
        warnings.filterwarnings("ignore", r"Found \d+ module\(s\) in eval mode")  # which is how dropout is off

    def configure_model(self) -> None:
        if not hasattr(self, "weights"):
            self.weights = self._load(frozen=False)
            self.policy = self.weights.model
            # In a list, so that Lightning neither moves it nor saves it.
            self._resident = [self._load(frozen=True).model] if self.options.reference == "resident" else []
            fitting = optimizers.default_token_budget(
                self.weights, self.options, grouped=self.data.options.group_by_problem
            )
            self.token_budget = min(self.ranks.gather(self.options.token_budget or fitting))

    def _load(self, *, frozen: bool) -> Weights:
        mesh = self.device_mesh["data_parallel"] if self.sharded and self.device_mesh else None
        return load_weights(self.source, self.options, self.placement, self.ranks, mesh, frozen=frozen, seed=run_seed())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return optimizers.make_optimizer(self.weights, self.options, self.package)

    def on_fit_start(self) -> None:
        trainer, run = self.trainer, self.data.run
        trainer.strategy.model = self  # DDP's hooks never see the master weights: `training_step` averages them
        self.weights.drop_gradients()  # those of a step that an earlier fit did not finish
        limits = trainer.max_steps, (trainer.max_epochs or -1) * self.data.order.steps_per_epoch
        self.total_steps = min(limit for limit in limits if limit > 0)
        first_step = self._resume["global_step"] if self._resume else 0
        if self.ranks.rank == 0:
            run.rewind(first_step)
            run.note(token_budget=self.token_budget, attention=self.policy.kernel, ranks=self.ranks.size)
        if self.data.validation_problems and not self._changed and not self.ranks.first(run.results("before").exists()):
            self._record({"val/accuracy": self._accuracy("before")}, to_loggers=True)
        self._start(trainer.optimizers[0])

    def on_validation_start(self) -> None:
        if self.trainer.state.fn == "validate":
            self._start(None)
        self._totals = torch.zeros(len(PAIR_METRICS) + 2, device=self.ranks.device)

    def _start(self, optimizer: Any) -> None:
        """Score the reference while the weights are still the initial ones, and only then restore a checkpoint."""
        store, root = self.data.store, cache_root(self.data.options.cache_dir)
        if self.ranks.any(store.reference is None):
            if not self._resident:
                casting = str(self.placement.dtype), self.options.quantization, self.policy.kernel, self.policy.compiled
                initial = cache(lambda: self._load(frozen=True).model if self._changed else self.policy)
                folder = entry(root, "reference", self.source.identity(root), casting, store.digest)
                store.reference = reference_scores(store, folder, initial, self.token_budget, self.ranks)
            if self.ranks.rank == 0:
                store.save()
        if self._resume:
            checkpoints.restore(Path(self._resume["cgpo_path"]), self.weights, optimizer, sharded=self.sharded)
            self._resume, self._changed = None, True

    # One batch is one optimizer step. It runs its own backward passes, one for each micro-batch.

    def pack(self, indices: np.ndarray) -> Step:
        return pack_step(self.data.store, indices, self.policy, self.token_budget, self.ranks)

    def _metrics(self, batch: MicroBatch) -> Tensor:
        """Sums over the micro-batch's pairs: PAIR_METRICS, then the counts of pairs and of tokens."""
        with torch.no_grad():
            reference = batch.logprobs(self._resident[0]) if self._resident else batch.reference
        assert reference is not None
        send, logprobs = self.policy.send, batch.logprobs(self.policy)
        sums = pair_metrics(logprobs, send(reference), send(batch.chosen_lengths), self.options).sum(0)
        tokens = batch.reading.packed.input_ids.numel() if len(batch.indices) else 0
        return torch.cat([sums, send(torch.tensor([len(batch.indices), tokens]))])

    def training_step(self, step: Step) -> Tensor:
        totals = []
        for batch in step.micro_batches:
            sums = self._metrics(batch)
            with torch.autocast(self.device.type, enabled=False):
                (sums[0] * self.ranks.size / step.pairs).backward()  # gradients are averaged over ranks
            totals.append(sums.detach())
        if self.ranks.size > 1 and not self.sharded:
            self.weights.average_gradients(self.ranks)
        self._totals = self.ranks.sum(torch.stack(totals).sum(0))
        return self._totals[0] / step.pairs

    def backward(self, *_: Any, **__: Any) -> None:
        pass

    def optimizer_zero_grad(self, *_: Any, **__: Any) -> None:
        """Lightning calls this between `training_step` and the update, where it would wipe the gradients."""

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        self._norm = optimizers.clip_gradients(
            self.weights, gradient_clip_val, by_value=gradient_clip_algorithm == "value"
        )
        if self.options.stochastic:
            torch.manual_seed(derive_seed(run_seed(), "rounding", self.global_step))

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        start, rate = time.perf_counter(), learning_rate(self.global_step, self.total_steps, self.options)
        optimizers.set_learning_rate(optimizer, rate)
        self._changed = True
        optimizer.step(closure=optimizer_closure)
        self.weights.finish_step(optimizer.optimizer)
        *sums, pairs, tokens, norm = torch.cat([self._totals, self._norm[None]]).tolist()  # the step's one wait
        require(
            math.isfinite(sums[0] + norm),
            f"The loss or gradient is not finite at step {self.global_step + 1}. Lower model.learning_rate.",
        )
        seconds = time.perf_counter() - start
        metrics = {name: total / pairs for name, total in zip(PAIR_METRICS, sums, strict=True)}
        metrics |= {"grad_norm": norm, "learning_rate": rate, "peak_memory_gib": peak_memory_gib(self.ranks.device)}
        metrics |= {"pairs_per_second": pairs / seconds, "tokens_per_second": tokens / seconds}
        self._record({f"train/{name}": value for name, value in metrics.items()}, step=self.global_step + 1)

    def validation_step(self, step: Step, *_: Any) -> None:
        for batch in step.micro_batches:
            self._totals += self._metrics(batch)

    def on_validation_epoch_end(self) -> None:
        if self.trainer.sanity_checking:
            return
        *sums, pairs, _ = self.ranks.sum(self._totals).tolist()
        metrics = {f"val/{name}": total / pairs for name, total in zip(PAIR_METRICS, sums, strict=True) if pairs}
        if self.data.validation_problems:
            name = f"step-{self.global_step}" if self.trainer.state.fn == "fit" else None
            metrics["val/accuracy"] = self._accuracy(name)
        self._record(metrics)

    def on_train_end(self) -> None:
        name = f"step-{self.global_step}"
        if self.data.validation_problems and not self.ranks.first(self.data.run.results(name).exists()):
            self._record({"val/accuracy": self._accuracy(name)}, to_loggers=True)

    def _accuracy(self, name: str | None) -> float:
        data = self.data
        policy, output = data.policy(self.placement), data.run.results(name) if name else None
        return accuracy.measure(
            policy, data.validation_problems, data.options.max_new_tokens, self.ranks, output, self.policy
        )

    def _record(self, metrics: dict[str, float], *, step: int | None = None, to_loggers: bool = False) -> None:
        """To the run's metrics.csv and to Lightning. `to_loggers` is for hooks in which `self.log` is not allowed."""
        step = self.global_step if step is None else step
        if self.ranks.rank == 0 and self.trainer.state.fn == "fit":
            epoch = max(0, step - 1) // self.data.order.steps_per_epoch
            self.data.run.append_metrics({"step": step, "epoch": epoch, **metrics})
        for logger in self.loggers if to_loggers else ():
            logger.log_metrics(metrics, step)
        for name, value in () if to_loggers else metrics.items():
            shown = name in ("train/loss", "val/loss", "val/accuracy")
            self.log(name, value, prog_bar=shown, batch_size=1, reduce_fx="max", sync_dist=name.startswith("val/"))

    # Checkpoints and the export

    def training_options(self, trainer: Any, data: CGPODataModule) -> dict[str, Any]:
        """What must stay the same for a run to resume."""
        options = {f"model.{k}": v for k, v in asdict(self.options).items() if k not in _NO_EFFECT_ON_TRAINING}
        options |= data.training_options() | {"seed_everything": run_seed(), "trainer.precision": trainer.precision}
        options["trainer.gradient_clip_val"] = trainer.gradient_clip_val
        options["trainer.gradient_clip_algorithm"] = "value" if trainer.gradient_clip_algorithm == "value" else "norm"
        if self.options.schedule != "constant" or self.options.warmup_ratio:  # else a run can simply be made longer
            options["trainer.max_epochs"] = -1 if trainer.max_epochs is None else trainer.max_epochs
            options["trainer.max_steps"] = trainer.max_steps
        if self.options.optimizer != "adamw":  # 8-bit state is quantized shard by shard
            options["the shards of 8-bit state"] = (
                trainer.world_size if isinstance(trainer.strategy, CGPOStrategy) else 0
            )
        return options | {"the policy's weights": self.source.identity(cache_root(data.options.cache_dir))}

    def _state(self) -> dict[str, Any]:
        pair = self.data.store[0]
        return {
            "format_version": FORMAT_VERSION,
            "options": self.training_options(self.trainer, self.data) | {"the pairs": self.data.store.digest},
            "policy": self.source.name,
            "revision": self.source.revision,
            "dtype": str(self.placement.dtype).removeprefix("torch."),
            "step": self.global_step,
            "run_dir": str(self.data.run.folder),
            "probe_ids": np.concatenate([pair.prefix_ids, pair.chosen_ids])[-256:].tolist(),
        }

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        optimizer = self.trainer.optimizers[0] if checkpoint.get("optimizer_states") else None
        checkpoint |= {"state_dict": checkpoints.state_tensors(self.weights, optimizer), "cgpo": self._state()}
        if optimizer:
            checkpoint["optimizer_states"] = []
            checkpoints.align_loops(checkpoint["loops"], self.global_step, self.data.order.steps_per_epoch)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved, path = checkpoint["cgpo"]["options"], Path(checkpoint["cgpo_path"])
        checkpoints.require_same_options(saved, self._state()["options"], path, training=self.trainer.state.fn == "fit")
        self._resume = checkpoint

    def export(self, folder: str | Path, *, replace: bool = False) -> None:
        """Write the policy as a Hugging Face model, into a new folder. With several ranks, all must call it."""
        require(hasattr(self, "weights"), "There is nothing to export yet: call Trainer.fit first.")
        if not replace:
            export.require_free(Path(folder))
        trained = {}
        for name, weight in self.weights.trainable.items():
            gathered = whole(weight.detach().to(self.ranks.device, self.placement.dtype))
            if self.ranks.rank == 0:
                trained[name] = gathered.cpu()
        self.ranks.gather(None)
        if self.ranks.rank == 0:
            export.write_model(Path(folder), self.source, trained, self._state())
        self.ranks.gather(None)

    def release(self) -> None:
        """Free the weights and the optimizer's state, once they are exported."""
        self.trainer.strategy.optimizers = []
        del self.weights, self.policy, self._resident
