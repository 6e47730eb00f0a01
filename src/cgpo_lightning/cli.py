"""The command line. It picks the verb before importing anything heavy, and turns failures into one line."""

import errno
import logging
import os
import re
import signal
import sys
import warnings
from collections.abc import Sequence

from cgpo_lightning.commands.process import import_for_good
from cgpo_lightning.errors import CGPOError, first_line
from cgpo_lightning.stopping import Stopped, exit_for, listen, signals

VERBS = {
    "plan": ("planning", "estimate a fit's memory, time and cost before running it"),
    "fit": ("training", "build or reuse pairs, train, and export a Hugging Face model"),
    "validate": ("training", "measure the loss and accuracy of a model or checkpoint on held-out data"),
    "build": ("training", "build pairs with fit's config and write them to a file, without training"),
    "export": ("functions", "turn a checkpoint into a Hugging Face model"),
    "evaluate": ("functions", "measure a model's accuracy on a benchmark"),
    "grade": ("functions", "grade responses that were made elsewhere"),
    "compare": ("functions", "compare results, with paired intervals and p-values"),
    "report": ("functions", "write the HTML page of a run or a pairs file"),
    "doctor": ("functions", "check this machine's GPU against the plain implementations"),
    "cache": ("functions", "show what the cache holds, or clear it"),
    "configs": ("functions", "list the shipped configs, or copy them"),
}
_HELP = f"""usage: cgpo VERB [options]        (or: python -m cgpo_lightning VERB [options])

Fork a model's answer at its least confident token, and train on the better and the worse branch.

{chr(10).join(f"  {verb:<10}{text}" for verb, (_, text) in VERBS.items())}

`cgpo VERB --help` explains a verb's options. To start: cgpo fit --config quickstart"""
_PATH_ERRORS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG)
_TALKATIVE = (
    "bitsandbytes",
    "kernels",
    "torchao",
    "torch.utils._pytree",
    "lightning.fabric.utilities.distributed",
    "lightning.fabric.utilities.rank_zero",
    "lightning.fabric.utilities.seed",
    "lightning.pytorch.accelerators.cuda",
    "lightning.pytorch.utilities.rank_zero",
)


def main(argv: Sequence[str] | None = None) -> None:
    verb, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if verb in ("-h", "--help"):
        print(_HELP)
        return
    _quiet_libraries()
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # some quantizers of transformers would fetch code on their own
    sys.path.append(os.getcwd())  # as under `python -m`, an option may name code in the current folder
    handlers = listen()
    try:
        if verb not in VERBS:
            raise CGPOError(f"{verb!r} is not a verb. Use one of {', '.join(VERBS)}.")
        import_for_good(f"cgpo_lightning.commands.{VERBS[verb][0]}").run(verb, arguments)
    except (Stopped, KeyboardInterrupt) as stop:
        print(
            "Stopped. Finished shards and checkpoints are kept, and the same command goes on from them.",
            file=sys.stderr,
        )
        raise exit_for(
            next(iter(stop.args), signal.SIGINT), first_rank=os.environ.get("SLURM_PROCID", "0") == "0"
        ) from None
    except Exception as error:
        message = explain(error)
        if message is None or os.environ.get("CGPO_TRACEBACK"):
            raise
        print(f"error: {' '.join(message.split())}", file=sys.stderr)
        sys.exit(2)
    finally:
        signals.reset()
        for number, handler in handlers.items():
            signal.signal(number, handler)


def explain(error: BaseException) -> str | None:
    """The cause and the remedy, for a failure that is not a bug."""
    text = str(error)
    if isinstance(error, CGPOError):
        return text
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left on device" in text:
        return (
            f"The disk is full ({first_line(error)}). Finished shards and checkpoints are kept. Free some space "
            "(`cgpo cache` shows the cache), or move data.cache_dir and trainer.default_root_dir, and run again."
        )
    if isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text:
        return (
            f"Out of memory ({first_line(error)[:120]}). When sampling, lower data.decode_slots. When training, lower "
            "model.token_budget, set model.activation_checkpointing=true, or add one of the hardware/ configs."
        )
    if isinstance(error, OSError) and error.errno in _PATH_ERRORS:
        return f"{f'{error.filename}: {error.strerror}' if error.filename else text}. Choose another path."
    if isinstance(error, RuntimeError) and re.search("Connection (closed|reset) by peer|remote process exited", text):
        return (
            "Another rank ended in the middle of the job. If it printed no error, it was killed, perhaps for lack of "
            "memory. The same command with --ckpt_path=last goes on."
        )
    if type(error).__name__ == "MisconfigurationException":
        return f"trainer: {text}"
    return None


def _quiet_libraries() -> None:
    """Of the libraries, only errors are shown. CGPO_VERBOSE=1 lets them speak."""
    if os.environ.get("CGPO_VERBOSE"):
        return
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    for name in _TALKATIVE:  # a filter too, since some set their own level when they are imported
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"(lightning|torch|torchao|transformers|peft|bitsandbytes)(\.|$)")
