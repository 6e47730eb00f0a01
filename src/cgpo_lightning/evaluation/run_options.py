"""The options of the run behind a results file, by which `compare` labels, pools and plots it."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from cgpo_lightning.errors import CGPOError, require
from cgpo_lightning.evaluation.results import Results
from cgpo_lightning.run import Run, read_config
from cgpo_lightning.sharing import HIDDEN, flattened, shareable

_SEEDS = ("seed_everything", "data.seed")
_NO_EFFECT = ("wandb.", "checkpoint.", "trainer.default_root_dir", "trainer.logger", "data.cache_dir")


def _run_config(results: Results) -> Path | None:
    """That of the run that exported the model, or else of the one in whose folder the results lie."""
    exports = [Path(model).expanduser() for model in results.models if len(results.models) == 1]
    runs = [export.parent for export in exports if export == Run(export.parent).model]
    configs = (Run(run).config for run in (*runs, *results.path.absolute().parents[:2]))
    return next(filter(Path.is_file, configs), None)


def option_value(results: Results, option: str) -> str:
    if not (path := _run_config(results)):
        raise CGPOError(
            f"{results.path}: no run folder found for its model ({', '.join(sorted(results.models)) or 'not named'}). "
            "Evaluate RUN/model, or move the results file into the run's folder, beside config.yaml."
        )
    value: Any = read_config(path)
    for key in option.split("."):
        value = {**(value.get("init_args") or {}), **value} if isinstance(value, dict) else {}
        require(key in value, f"option={option}: {path} has no `{key}` there. It has: {', '.join(value) or 'a value'}.")
        value = value[key]
    if isinstance(value, dict):
        require("class_path" in value, f"option={option} is a section. Add one of its keys: {', '.join(value)}.")
        return str(value["class_path"]).rpartition(".")[2]
    return "null" if value is None else str(value)


def differing_options(everything: Sequence[Results]) -> list[dict[str, Any]]:
    """For each one, its values of the options in which the runs differ. All are empty if a run is not found."""
    paths = list(map(_run_config, everything))
    configs: list[dict[str, Any]] = [{} for _ in paths]
    with suppress(CGPOError):  # a file of that name may be another program's
        configs = [flattened(read_config(path)) if path and all(paths) else {} for path in paths]
    names = dict.fromkeys(name for config in configs for name in config if not name.startswith(_NO_EFFECT))
    differing = [name for name in names if any(config.get(name) != configs[0].get(name) for config in configs)]
    if "seed_everything" in differing and all(c.get("data.seed") in (None, c.get("seed_everything")) for c in configs):
        differing = [name for name in differing if name != "data.seed"]
    return [{name: config.get(name) for name in differing} for config in configs]


def label(options: dict[str, Any]) -> str:
    """A table may be shared, so a path is left out."""
    shown = {name: value for name, value in shareable(options).items() if value != HIDDEN}
    return ", ".join(f"{name.rpartition('.')[2].removesuffix('_everything')}={value}" for name, value in shown.items())


def seed_groups(options: Sequence[dict[str, Any]]) -> list[tuple[str, list[int]]]:
    """The label and the places of each set of runs that differ in their seeds and in nothing else."""
    rest = [{name: value for name, value in one.items() if name not in _SEEDS} for one in options]
    groups = {repr(one): [place for place, other in enumerate(rest) if other == one] for one in rest}
    return [
        (", ".join(filter(None, [label(rest[places[0]]), f"mean of {len(places)} seeds"])), places)
        for places in groups.values()
        if len(places) == len({repr(options[place]) for place in places}) > 1
    ]
