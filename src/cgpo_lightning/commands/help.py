"""The short `--help` of the verbs that take a config. Each explanation is the option's own, from the parser."""

import argparse
import re
import textwrap
from typing import Any

_OPENING = {
    "fit": "Build training data from problems, train on it, and write a Hugging Face model and a report.",
    "plan": "Estimate the memory, time, disk and cost of a fit. It takes all of fit's options.",
    "build": "Build the pairs that a fit would train on, and write them to a file. It takes all of fit's options.",
    "validate": "Measure the loss and the accuracy of a model or a checkpoint. It takes all of fit's options.",
}
_EXAMPLE = {"plan": "--gpu h100", "build": "--output pairs.jsonl", "validate": "--ckpt_path last"}
_SECTIONS = {
    "Required, here or in a config": "model.policy data.problems output!",
    "The plan": "gpu gpus price probe",
    "Data": "data.validation_problems data.test_problems data.checker data.reward data.template data.max_new_tokens "
    "data.solution_column data.budget data.server",
    "Training": "model.learning_rate model.beta model.lora_rank trainer.max_epochs",
    "The run": "config ckpt_path trainer.default_root_dir trainer.devices seed_everything",
}
_OWN_WORDS = {  # Lightning's text for these is long, or untrue here
    "config": "A YAML file, or a name that `cgpo configs` lists. Several compose from left to right.",
    "seed_everything": "The seed of sampling and training.",
    "trainer.max_epochs": "Passes over the pairs of each round. By default 1, or the paper's 4 with a reward.",
    "trainer.max_steps": "Stop after this many optimizer steps in all.",
    "trainer.default_root_dir": "Where each run gets a new folder.",
    "trainer.devices": "How many GPUs to use. By default, all.",
    "trainer.strategy": "auto, ddp or fsdp. On several GPUs, auto takes fsdp if ddp would leave too little memory.",
    "trainer.precision": "bf16-mixed or 32-true. By default, bf16-mixed where the hardware has it.",
    "trainer.accelerator": "auto, cuda or cpu.",
    "trainer.logger": "Lightning loggers, such as TensorBoardLogger. A run always writes metrics.csv.",
}
_REFUSED = ("accumulate_grad_batches", "overfit_batches", "limit_train_batches")
_UNUSED = ("limit_test_batches", "limit_predict_batches")
_WIDTH, _INDENT = 118, 30


def correct_help(parser: Any) -> None:
    for action in parser._actions:
        if action.dest.removeprefix("trainer.") in (*_REFUSED, *_UNUSED):
            action.help = argparse.SUPPRESS
        else:
            action.help = _OWN_WORDS.get(action.dest, action.help)


def short_help(parser: Any, verb: str) -> str:
    actions = {action.dest: action for action in parser._actions}
    example = f"cgpo {verb} --model.policy HuggingFaceTB/SmolLM2-135M-Instruct --data.problems train.jsonl \\\n"
    example += f"    --data.validation_problems validation.jsonl {_EXAMPLE.get(verb, '')}".rstrip()
    parts = [f"usage: cgpo {verb} [--config FILE] [options]", _OPENING[verb], textwrap.indent(example, "  ")]
    for title, names in _SECTIONS.items():
        wanted = [name.rstrip("!") for name in names.split() if not name.endswith("!") or verb == "build"]
        if lines := [_line(actions[name]) for name in wanted if name in actions]:
            parts.append("\n".join([f"{title}:", *lines]))
    return "\n\n".join([*parts, f"`cgpo {verb} --help all` lists every option."])


def _line(action: Any) -> str:
    text = re.sub(r"\s+", " ", action.help).replace("%%", "%")
    if action.default not in (None, 0, "auto"):
        text += f" (default: {action.default})"
    flag = f"  --{action.dest}".ljust(_INDENT)
    return textwrap.fill(text, _WIDTH, initial_indent=flag, subsequent_indent=" " * _INDENT, break_on_hyphens=False)
