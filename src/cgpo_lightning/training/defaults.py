"""The defaults that depend on the recipe, the data and the model."""

from contextlib import suppress
from itertools import islice
from typing import Any

from cgpo_lightning.errors import CGPOError, require
from cgpo_lightning.storage.tables import read_rows

_MOST_ROUNDS, _LEAST_SAMPLES_A_ROUND = 8, 70
_RATE_TIMES_WIDTH = 1.25e-5 * 576  # tuned at a width of 576. Adam's best rate falls in proportion to the width.


def settle_defaults(trainer: Any, module: Any, data: Any, *, rounds: bool) -> None:
    """Fill in each option that was left unset. `rounds` says whether the caller can run more than one round."""
    options, model = data.options, module.options
    module.left_to_default |= {f"{'trainer' if n == 'max_epochs' else 'model'}.{n}" for n in module.unset_options}
    module.left_to_default |= {f"data.{name}" for name in data.unset_options}
    single = trainer.max_steps != -1 or trainer.fast_dev_run or model.reference == "resident"
    if data.round.count == 1 and (options.rounds or 1) > 1:
        require(rounds, f"data.rounds={options.rounds} needs cgpo_lightning.fit(module, data, trainer), or `cgpo fit`.")
        require(
            not single,
            f"data.rounds={options.rounds} takes trainer.max_epochs for each round. It works with neither "
            "trainer.max_steps, trainer.fast_dev_run nor model.reference=resident.",
        )
    samples = 0
    if (
        options.verified
        and options.problems
        and not options.samples
        and not (options.rounds and options.pairs_per_step)
    ):
        samples = len(data.problems) * options.samples_per_problem
    most = min(_MOST_ROUNDS, samples // _LEAST_SAMPLES_A_ROUND) if rounds and not (single or options.server) else 1
    options.rounds = options.rounds or max(1, most)
    unsettled = module.unset_options or not options.pairs_per_step
    verified = options.verified or (unsettled and options.pairs and _holds_trees(options.pairs))
    options.pairs_per_step = options.pairs_per_step or (
        min(128, max(8, samples // options.rounds // 64)) if verified else 128
    )
    data.hparams.update(rounds=options.rounds, pairs_per_step=options.pairs_per_step)
    if verified:
        rate = _RATE_TIMES_WIDTH / module.source.config.get_text_config().hidden_size * (10 if model.lora_rank else 1)
        defaults = {"learning_rate": float(f"{rate:.2g}"), "warmup_ratio": 0.0, "nll_weight": 1.0}
        unset = {
            name
            for name in module.unset_options & defaults.keys()
            if module.hparams[name] == module.hparams_initial[name]
        }
        module.hparams.update({name: defaults[name] for name in unset})
        if "max_epochs" in module.unset_options:
            trainer.fit_loop.max_epochs = 1
    module.unset_options = set()


def _holds_trees(pairs: str) -> bool:
    """Whether a file of pairs begins as one that the verified recipe wrote."""
    with suppress(CGPOError):  # a resumed run needs no such file, and a new one reports the fault when it builds
        return any(row.get("branch_ids") for row in islice(read_rows(pairs), 1))
    return False
