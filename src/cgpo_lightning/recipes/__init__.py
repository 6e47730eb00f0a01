"""Recipes turn problems into rows to train on. Subclass `Recipe` for your own."""

from cgpo_lightning.recipes.exploring import Response, Start
from cgpo_lightning.recipes.interface import Recipe
from cgpo_lightning.recipes.paper import Paper
from cgpo_lightning.recipes.ready_made import ReadyMade
from cgpo_lightning.recipes.search import Search
from cgpo_lightning.recipes.verified import Verified

__all__ = ["Paper", "ReadyMade", "Recipe", "Response", "Search", "Start", "Verified"]
