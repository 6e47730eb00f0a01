"""The verbs that are one function or dataclass, whose signature and docstring are their options."""

import shutil
from datetime import datetime
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser
lazy import torch
lazy from transformers.utils.logging import disable_progress_bar

from cgpo_lightning.commands.parsing import (
    one_line_errors,
    parser_options,
    resolve_configs,
    shipped_configs,
    with_tasks_of_fit_configs,
)
from cgpo_lightning.commands.process import import_for_good, tune_process
from cgpo_lightning.errors import require
from cgpo_lightning.storage.cache import cache_root, entries
lazy from cgpo_lightning.commands.launching import launched, slurm_nodes

_TARGETS = {
    "export": "export.model.export",
    "evaluate": "evaluation.evaluate.Evaluation",
    "grade": "evaluation.grade.grade",
    "compare": "evaluation.compare.compare",
    "report": "report.page.report",
    "doctor": "doctor.doctor.doctor",
    "cache": "commands.functions.cache",
    "configs": "commands.functions.configs",
}
_POSITIONALS: dict[str, dict[str, dict[str, Any]]] = {
    "compare": {
        "base": {"help": "The starting model's results file."},
        "others": {"nargs": "+", "help": "The results files to compare with it."},
    },
    "report": {"source": {"help": "A run's folder, or a pairs file."}},
}


def run(verb: str, arguments: list[str]) -> None:
    module, _, name = f"cgpo_lightning.{_TARGETS[verb]}".rpartition(".")
    target, positionals = getattr(import_for_good(module), name), _POSITIONALS.get(verb, {})
    parser = ArgumentParser(description=target.__doc__.partition("\n\n")[0], **parser_options(verb))
    parser.add_argument(
        "-c",
        "--config",
        action="config",
        help=f"A YAML file of these options{', or a config of `fit`' * (verb == 'evaluate')}.",
    )
    for positional, options in positionals.items():
        parser.add_argument(positional, **options)
    add = parser.add_class_arguments if isinstance(target, type) else parser.add_function_arguments
    add(target, skip=set(positionals), as_group=False)
    with one_line_errors(verb):
        arguments = resolve_configs(arguments)
        values = parser.parse_args(with_tasks_of_fit_configs(arguments) if verb == "evaluate" else arguments).as_dict()
    result = target(**{key: value for key, value in values.items() if key != "config"})
    if verb == "evaluate":
        _evaluate_on_every_gpu(result)


def _evaluate_on_every_gpu(evaluation: Any) -> None:
    import_for_good("cgpo_lightning.sampling.responder")
    disable_progress_bar()
    tune_process()
    if torch.cuda.device_count() < 2 or evaluation.spread or evaluation.server:
        evaluation.run()
        return
    with launched(slurm_nodes(), accelerator="cuda", devices="auto") as ranks:
        evaluation.run(ranks.device, ranks.rank, ranks.size)


def cache(cache_dir: str | None = None, clear: bool = False, only: str = "") -> None:
    """Show what the cache holds, or clear it. Runs do not depend on it: clearing costs only the time to rebuild.

    Args:
        cache_dir: By default, cgpo_lightning in the user's cache folder.
        clear: Set to true to delete the entries that are listed.
        only: List only the entries whose name starts with this, such as reference.
    """
    root, total = cache_root(cache_dir, writing=clear), 0
    found = [entry for entry in entries(root) if entry.name.startswith(only)]
    for entry in sorted(found, key=lambda path: path.stat().st_mtime):
        size = sum(file.stat().st_size for file in entry.iterdir())
        print(f"{datetime.fromtimestamp(entry.stat().st_mtime):%Y-%m-%d %H:%M}  {size / 2**20:9.1f} MiB  {entry.name}")
        total += size
        if clear:
            shutil.rmtree(entry)
    print(f"{'Deleted' if clear else 'Found'} {len(found)} entries, {total / 2**20:.1f} MiB, in {root}.")
    if found and not clear:
        print("Add --clear=true to delete them.")


def configs(copy_to: str | None = None) -> None:
    """List the shipped configs. `--config NAME` finds each of them from any folder.

    Args:
        copy_to: A new folder to copy them into, for editing or for `wandb sweep`.
    """
    root = shipped_configs()
    if copy_to:
        require(not (folder := Path(copy_to).expanduser()).exists(), f"{copy_to} exists. Name a new folder.")
        print(f"Copied to {shutil.copytree(root, folder)}")
        return
    for path in sorted(root.rglob("*.yaml")):
        name, title = path.relative_to(root).with_suffix(""), path.read_text(encoding="utf-8").partition("\n")[0]
        print(f"{name!s:<38}{title.removeprefix('# ')}")
