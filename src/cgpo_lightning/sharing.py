"""Which options may stand in what gets shared: the model card, cgpo.json, the report and W&B's config.

Only what is known to be safe does. A path, a URL and any text or whole number that a user's own class takes may be
private, and is left out.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

HIDDEN = "(not shared)"
_CHOICES = """model.schedule model.reference model.optimizer model.quantization data.quantization data.branches
    data.template data.system data.stop data.reward.quantization
    trainer.accelerator trainer.strategy trainer.precision trainer.devices
    trainer.gradient_clip_algorithm trainer.val_check_interval wandb.project wandb.name""".split()  # noqa: SIM905
_COUNTS = re.compile(
    r"seed_everything|(trainer|checkpoint)\.\w+|model\.(beta|learning_rate|warmup_ratio|weight_decay|nll_weight|"
    r"label_smoothing|lora_rank|lora_alpha|token_budget)|data\.(limit|hold_out|rounds|budget|samples_per_problem|temperature|max_new_tokens|"
    r"max_length|candidates|stop_quantile|seed|pairs_per_step|validation_fraction|shard_size|decode_slots|reward\.rollouts)"
)
_SECTIONS = ("model.", "data.", "data.reward.", "data.recipe.", "trainer.", "checkpoint.", "wandb.")
REWARD_WEIGHTS = "the weights in the reward model's folder"
_SOURCES = (
    "model.policy",
    "data.policy",
    "data.problems",
    "data.pairs",
    "data.validation_problems",
    "data.test_problems",
    "data.reward.model",
)
_PUBLIC_NAME = re.compile(r"[\w-][\w.-]*(/[\w.-]+)?(@[\w.-]+)?(:[\w.-]+){0,2}")
_DATA_FILE = re.compile(r"(?i)\.(jsonl?|ndjson|[ct]sv|parquet|gz)$")


def flattened(options: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """By dotted names, as on the command line. A section's class stands under the section's own name."""
    flat: dict[str, Any] = {}
    for name, value in options.items():
        key = prefix if name in ("init_args", "class_path", "class") else f"{prefix}{name}."
        is_section = isinstance(value, dict) and key in _SECTIONS  # the keys of a user's own mapping may be private
        flat |= flattened(value, key) if is_section else {key.removesuffix("."): value}
    return flat


def shareable(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options by their dotted names, less the hashes of inputs, and with HIDDEN for each value that is not safe."""
    shared = {name: _shared(name, value) for name, value in flattened(options).items() if not name.startswith("the ")}
    return shared | ({"data.reward.model": HIDDEN} if options.get(REWARD_WEIGHTS) else {})


def _shared(name: str, value: Any) -> Any:
    if isinstance(value, bool | float | None) or value == [] or (isinstance(value, int) and _COUNTS.fullmatch(name)):
        return value
    if name in ("model", "data", "data.reward", "data.recipe", "data.fork_rule", "data.checker") and isinstance(
        value, str
    ):
        return value.rpartition(".")[2]
    return value if name in _CHOICES or (name in _SOURCES and _is_public_name(str(value))) else HIDDEN


def _is_public_name(source: str) -> bool:
    """A hub id or a built-in set, and no path."""
    return bool(_PUBLIC_NAME.fullmatch(source)) and not _DATA_FILE.search(source) and not Path(source).exists()
