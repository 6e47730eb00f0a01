"""Which recipe a set of options asks for."""

from cgpo_lightning.errors import require
from cgpo_lightning.recipes.interface import RECIPE_OPTIONS, Recipe
from cgpo_lightning.recipes.options import DataOptions
from cgpo_lightning.recipes.paper import Paper
from cgpo_lightning.recipes.ready_made import ReadyMade
from cgpo_lightning.recipes.search import Search
from cgpo_lightning.recipes.verified import Verified


def choose_recipe(options: DataOptions, earlier: str | None = None) -> Recipe:
    """The one that is named, or else the first that reads all the given options. `earlier` is a resumed run's."""
    given = {name for name in RECIPE_OPTIONS if getattr(options, name) is not None}
    built_in = [Search(), Verified(), Paper(), ReadyMade()]
    best = min(built_in, key=lambda recipe: (len(given - recipe.reads), type(recipe).__name__ != earlier))
    recipe = options.recipe or best
    unread = ", ".join(f"data.{name}" for name in sorted(given - recipe.reads))
    require(not unread, f"The recipe {type(recipe).__name__} does not read {unread}. Unset that, or set data.recipe.")
    return recipe
