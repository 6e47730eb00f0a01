"""Options in, and one frozen record out. Every default is decided here, once."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from cgpo_lightning.errors import require
from cgpo_lightning.recipes import Recipe
from cgpo_lightning.recipes.choice import choose_recipe
from cgpo_lightning.recipes.corpus import Corpus
from cgpo_lightning.recipes.options import DataOptions
from cgpo_lightning.training.options import ModelOptions
from cgpo_lightning.training.ranks import run_seed

_PAPERS = {
    "data.rounds": 1,
    "data.samples_per_problem": 1,
    "data.temperature": 0.7,
    "data.candidates": 8,
    "data.stop_quantile": 0.02,
    "data.branches": "step",
    "data.pairs_per_step": 128,
    "trainer.max_epochs": 4,
}
"""The defaults that a recipe does not replace. ModelOptions has those of the `model` section."""


@dataclass(frozen=True)
class Settings:
    model: ModelOptions
    data: DataOptions
    recipe: Recipe
    epochs: int
    """In each round. With -1, `max_steps` alone ends the run."""
    max_steps: int
    chosen: dict[str, Any]
    """The plain value of each option that was left unset, by its dotted name."""


def resolve(
    corpus: Corpus,
    model: Mapping[str, Any] | None = None,
    *,
    max_epochs: int | None = None,
    max_steps: int = -1,
    one_round: bool = False,
    earlier: Mapping[str, Any] | None = None,
) -> Settings:
    """Fill in every option that is None.

    Args:
        model: The options of the `model` section.
        one_round: Whether the caller is a build or a trial, which can run no more than that.
        earlier: What a run that is resumed chose. It keeps those values, also where a default has changed since.
    """
    given, earlier = corpus.options, earlier or {}
    model = {field.name: (model or {}).get(field.name, field.default) for field in fields(ModelOptions)}
    resident = model["reference"] == "resident"
    require(
        not resident or given.rounds in (None, 1),
        f"data.rounds={given.rounds} has a new reference in each round, so it cannot take model.reference=resident.",
    )
    recipe = choose_recipe(given, earlier.get("data.recipe", {}).get("class"))
    defaults: dict[str, Any] = _PAPERS | recipe.defaults(corpus, lora=bool(model["lora_rank"]))
    if resident or given.server or one_round:
        defaults["data.rounds"] = 1
    if one_round:  # it measures nothing
        defaults.pop("data.hold_out", None)
    defaults |= earlier

    def filled(section: str, options: Mapping[str, Any]) -> dict[str, Any]:
        return {name: defaults.get(f"{section}.{name}") if value is None else value for name, value in options.items()}

    data = DataOptions(**filled("data", vars(replace(given, recipe=recipe))))
    data = replace(data, seed=run_seed() if given.seed is None else given.seed, rounds=_rounds(data, corpus))
    options = ModelOptions(**filled("model", model))
    epochs: int = -1 if max_steps > 0 and data.rounds == 1 else defaults["trainer.max_epochs"]
    epochs = epochs if max_epochs is None else max_epochs
    require(
        epochs > 0 or (max_steps > 0 and data.rounds == 1),
        "The schedule needs an end: set trainer.max_epochs above 0 or, for one round, trainer.max_steps.",
    )
    chosen = {f"model.{name}": value for name, value in asdict(options).items() if model[name] is None}
    chosen |= {f"data.{name}": value for name, value in data.as_plain_values().items() if getattr(given, name) is None}
    chosen |= {"trainer.max_epochs": epochs} if max_epochs is None and epochs > 0 else {}
    chosen = {name: value for name, value in chosen.items() if value is not None and name != "data.seed"}
    return Settings(options, data, recipe, epochs, max_steps, chosen)


def _rounds(data: DataOptions, corpus: Corpus) -> int:
    """No more than there are samples to fill."""
    return (
        data.rounds if data.rounds == 1 else max(1, min(data.rounds, len(corpus.problems) * data.samples_per_problem))
    )
