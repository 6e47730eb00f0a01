"""Finding the run that `--ckpt_path` means."""

from pathlib import Path
from typing import Any

import yaml

from cgpo_lightning.training.checkpoints import changed_options, read_meta
from cgpo_lightning.training.run import Run
from cgpo_lightning.training.saving import saved_steps


def newest_checkpoint(root: Path, options: dict[str, Any], config: dict[str, Any]) -> Path | None:
    """The last checkpoint of the newest run that trains the same thing, on whatever devices.

    What is not in the config, such as the policy's weights, does not count: a change there is to be refused by name,
    and not answered with a fresh start.
    """
    configured = {name: value for name, value in options.items() if not name.startswith("the ")}
    for folder in sorted(root.glob("*/checkpoints"), reverse=True):
        run = Run(folder.parent)
        for path in saved_steps(run)[-1:] if run.config.exists() else ():
            same_policy = yaml.safe_load(run.config.read_bytes())["model"]["policy"] == config["model"]["policy"]
            if same_policy and not changed_options(read_meta(path)["cgpo"]["options"], configured):
                return path
    return None


def run_of(checkpoint: Path, state: dict[str, Any]) -> Path:
    """The run around the checkpoint, wherever that has been moved to, or else the one that wrote it."""
    around = checkpoint.resolve().parent.parent
    return around if Run(around).pairs.exists() else Path(state["run_dir"])
