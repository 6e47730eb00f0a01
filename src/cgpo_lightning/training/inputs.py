"""What a run's result rests on besides its options, by content. A run resumes only while all of it is the same."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from cgpo_lightning.errors import CGPOError
from cgpo_lightning.models.source import RECIPE_FILE
from cgpo_lightning.problems.arithmetic import arithmetic_rows
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.problems.templates import Prompting
from cgpo_lightning.rewards.interface import is_built_in
from cgpo_lightning.rewards.model import ModelReward
from cgpo_lightning.sharing import REWARD_WEIGHTS
from cgpo_lightning.storage.cache import cache_root, digest, file_hash
from cgpo_lightning.storage.fingerprint import fingerprint
from cgpo_lightning.storage.tables import read_rows


def data_inputs(data: Any) -> dict[str, str]:
    options, source, root = data.options, data.source, cache_root(data.options.cache_dir)
    prompting = source.chat_template, Prompting().inheriting(source.json(RECIPE_FILE)), sorted(source.eos_ids)
    inputs = {
        "the chat template or the stop tokens": fingerprint(prompting),
        "the content of data.validation_problems": problems_digest(data.validation_problems),
        "the code of data.fork_rule": fingerprint(options.fork_rule, strict=False),
        "the code of data.checker": fingerprint(options.checker, strict=False),
        "the code of the data module": class_code(data.__class__),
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


def _reward(reward: Any, root: Path) -> str:
    """This package's own code is left out, so that a run can resume after an upgrade."""
    if not is_built_in(type(reward).identity):
        return fingerprint((type(reward), reward.identity(root)), strict=False)
    return fingerprint((type(reward), reward.attributes()), strict=False)
