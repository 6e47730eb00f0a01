"""What a run's result rests on besides its options, by content. A run resumes only while all of it is the same."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from cgpo_lightning.errors import CGPOError
from cgpo_lightning.models.source import RECIPE_FILE, ModelSource
from cgpo_lightning.problems.arithmetic import arithmetic_rows
from cgpo_lightning.problems.checker import checker_identity
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.problems.templates import Prompting
from cgpo_lightning.recipes.corpus import Corpus
from cgpo_lightning.rewards.interface import Reward, is_built_in
from cgpo_lightning.rewards.model import ModelReward
from cgpo_lightning.sharing import REWARD_WEIGHTS
from cgpo_lightning.storage.cache import digest, file_hash
from cgpo_lightning.storage.fingerprint import fingerprint
from cgpo_lightning.storage.tables import read_rows

_TAKEN = WeakKeyDictionary[Corpus, tuple[ModelSource, dict[str, Any]]]()


def data_inputs(corpus: Corpus) -> dict[str, Any]:
    """Taken once, before any of the user's code runs, since running it may change the variables that it reads."""
    if corpus not in _TAKEN or _TAKEN[corpus][0] is not corpus.source:
        _TAKEN[corpus] = corpus.source, _inputs(corpus)
    return _TAKEN[corpus][1]


def _inputs(corpus: Corpus) -> dict[str, Any]:
    options, source, root = corpus.options, corpus.source, corpus.cache
    prompting = source.chat_template, Prompting().inheriting(source.json(RECIPE_FILE)), sorted(source.eos_ids)
    own_recipe = bool(options.recipe) and not is_built_in(type(options.recipe))
    inputs = {
        "the chat template or the stop tokens": fingerprint(prompting),
        "the content of data.validation_problems": problems_digest(corpus.validation_problems),
        "the rows of data.validation_problems": options.checker and digest([p.row for p in corpus.validation_problems]),
        "the content of data.test_problems": problems_digest(corpus.test_problems),
        "the code of data.fork_rule": fingerprint(options.fork_rule, strict=False),
        "the code of data.checker": checker_identity(options.checker, strict=False),
        "the code or arguments of data.recipe": own_recipe and fingerprint(options.recipe, strict=False),
        "the code or arguments of data.reward": options.reward and _reward(options.reward, root),
    }
    if isinstance(options.reward, ModelReward) and options.reward.source.local:
        inputs[REWARD_WEIGHTS] = options.reward.source.identity(root)
    for name in ("problems", "pairs", "samples"):
        # A run holds its own pairs, so it goes on where their source is out of reach. A new run reports that later.
        with suppress(CGPOError):
            sources = options.problem_sources if name == "problems" else filter(None, [getattr(options, name)])
            inputs[f"the content of data.{name}"] = digest([_content(source, root) for source in sources])
    return inputs


def problems_digest(problems: Iterable[Problem]) -> str:
    return digest([digest(problem.id, problem.gold) for problem in problems])


@cache
def class_code(kind: Any) -> str:
    """Taken once for each class, since running its code may change the variables that it reads."""
    return fingerprint(kind, strict=False)


def _content(source: str, root: Path) -> str:
    if arithmetic_rows(source):
        return ""
    if type(source) is str and (path := Path(source).expanduser()).is_file():
        return file_hash(path, root)
    return digest([digest(row.original) for row in read_rows(source)])


def _reward(reward: Reward, root: Path) -> str:
    """This package's own code is left out, so that a run can resume after an upgrade."""
    if not is_built_in(type(reward).identity):
        return fingerprint((type(reward), reward.identity(root)), strict=False)
    return fingerprint((type(reward), reward.attributes()), strict=False)
