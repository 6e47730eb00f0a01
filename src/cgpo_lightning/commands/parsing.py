"""What the parsers of all verbs share: one-line errors, no abbreviations, and the shipped configs."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentError, set_parsing_settings

from cgpo_lightning.errors import CGPOError, first_line, require
from cgpo_lightning.sharing import flattened
lazy from cgpo_lightning.problems.task import Task

_WITH_A_CONFIG = ("fit", "plan", "build", "validate")
set_parsing_settings(docstring_parse_attribute_docstrings=True)


def parser_options(verb: str) -> dict[str, Any]:
    return {"prog": f"cgpo {verb}", "allow_abbrev": False, "exit_on_error": False}


@contextmanager
def one_line_errors(verb: str) -> Iterator[None]:
    try:
        yield
    except ArgumentError as error:
        require(
            not re.search(r"model\.(init_args\.)?policy.*(required|value: None)", str(error), re.DOTALL),
            "model.policy is not set. Add --model.policy with a hub id or a folder.",
        )
        message = re.sub(r"\s+", " ", str(error))[:600].rstrip(". ")
        raise CGPOError(
            f"{message}. `cgpo {verb} --help{' all' * (verb in _WITH_A_CONFIG)}` lists the options."
        ) from None
    except ValueError as error:  # the parser wraps what a constructor raises
        cause: BaseException | None = error
        while cause and not isinstance(cause, CGPOError):
            cause = cause.__cause__
        raise cause or error from None


def shipped_configs() -> Path:
    """Inside the package once installed, and at the top of a checkout."""
    package = Path(__file__).parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parents[1] / "configs"


def resolve_configs(arguments: list[str]) -> list[str]:
    """Let `--config quickstart` and `--config configs/quickstart.yaml` find the shipped file from any folder."""
    split = [part for a in arguments for part in (a.split("=", 1) if a.startswith("--config=") else [a])]
    return [_find(a) if before in ("--config", "-c") else a for before, a in zip(["", *split], split, strict=False)]


def _find(name: str) -> str:
    if name.lstrip().startswith("{"):  # inline JSON, as W&B's agent passes it
        return name
    shipped = shipped_configs() / f"{name.removeprefix('configs/').removesuffix('.yaml')}.yaml"
    path = Path(name).expanduser()
    require(path.exists() or shipped.is_file(), f"{name}: no such config file. `cgpo configs` lists the shipped ones.")
    path = shipped if shipped.is_file() and not path.is_file() else path
    try:
        if path.is_file():
            require(
                yaml.safe_load(path.read_text(encoding="utf-8")), f"{name} sets nothing. Add options, or leave it out."
            )
    except yaml.YAMLError as error:
        raise CGPOError(
            f"{name} is not valid YAML ({error}). Indent with spaces, and quote text with a colon."
        ) from None
    except UnicodeDecodeError:
        raise CGPOError(f"{name} is not UTF-8 text. Save it again as UTF-8.") from None
    except CGPOError:
        raise
    except (RecursionError, ValueError) as error:
        raise CGPOError(
            f"{name} has a value that is too deep or too long to read ({first_line(error)[:80]}). Mend it."
        ) from None
    return str(path)


def named_class(arguments: list[str], section: str) -> str | None:
    """The first class that a flag or a config names for `model` or `data`. With none, the section has plain options."""
    for before, argument in zip(["", *arguments], arguments, strict=False):
        flag, _, text = argument.partition("=") if argument.startswith("--") else (before, "", argument)
        value: Any = None
        if flag in ("--config", "-c") and (text.lstrip().startswith("{") or Path(text).is_file()):
            config = yaml.safe_load(text if text.lstrip().startswith("{") else Path(text).read_bytes())
            value = config.get(section, config.get(f"{section}.class_path")) if isinstance(config, dict) else None
        elif flag in (f"--{section}", f"--{section}.class_path", f"--{section}.help"):
            value = yaml.safe_load(Path(text).read_bytes() if Path(text).is_file() else text)
        name = value.get("class_path") if isinstance(value, dict) else value
        if isinstance(name, str) and re.fullmatch(r"[\w.]+(?<!\.yaml)", name):
            return name
    return None


def with_tasks_of_fit_configs(arguments: list[str]) -> list[str]:
    """For `evaluate`, a `fit` config stands for its model, its task, and its test or else its validation problems."""
    pairs = zip(["", *arguments], arguments, strict=False)
    return [_task_of(argument) if before in ("--config", "-c") else argument for before, argument in pairs]


def _task_of(given: str) -> str:
    config = yaml.safe_load(given if given.lstrip().startswith("{") else Path(given).read_bytes())
    options = flattened(config) if isinstance(config, dict) else {}
    if not any(name.startswith(("data.", "model.", "trainer.")) for name in options):
        return given
    shared = {field.name for field in fields(Task)} - {"limit"} | {"max_new_tokens", "cache_dir", "decode_slots"}
    task = {name: options.get(f"data.{name}") for name in shared}
    task |= {"model": options.get("model.policy"), "trust_remote_code": options.get("model.trust_remote_code")}
    task["benchmark"] = options.get("data.test_problems") or options.get("data.validation_problems")
    return json.dumps({name: value for name, value in task.items() if value is not None})
