"""Finding the device to run on, and refusing a set-up that would be a surprise."""

import os
import shutil
import subprocess
import sysconfig
import warnings
from pathlib import Path

import psutil
import torch

from cgpo_lightning.errors import CGPOError, first_line, require
from cgpo_lightning.models.attention import BLOCKED, usable_kernels

_USE_THE_CPU = "To run on the CPU, set CUDA_VISIBLE_DEVICES to an empty value, or pass --trainer.accelerator=cpu."


def default_device() -> torch.device:
    """The GPU, or the CPU if there is none. A GPU that torch cannot use is an error, and no reason to crawl."""
    if torch.cuda.is_available():
        built = [int(name[3:].rstrip("af")) for name in torch.cuda.get_arch_list() if name.startswith("sm_")]
        major, minor = torch.cuda.get_device_capability()
        require(
            10 * major + minor >= min(built, default=0),
            f"This build of torch has no kernels for the {torch.cuda.get_device_name()} (compute capability "
            f"{major}.{minor}). Install a build for an older CUDA from pytorch.org. {_USE_THE_CPU}",
        )
        return torch.device("cuda")
    if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and (found := installed_gpus()):
        raise CGPOError(f"This machine has a GPU ({found[0]}), but {_why_no_cuda()} {_USE_THE_CPU}")
    return torch.device("cpu")


def installed_gpus() -> list[str]:
    """Each card's name and driver, as the driver's own tool reports them."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True, check=False)
    return [] if done.returncode else [line.replace(", ", ", driver ") for line in done.stdout.splitlines()]


def _why_no_cuda() -> str:
    if not torch.version.cuda:
        return f"torch {torch.__version__} is a build without CUDA. Install a CUDA build from pytorch.org."
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()
        cause = "it finds no device"
    except (RuntimeError, AssertionError) as error:
        cause = first_line(error).partition(". ")[0]
    return (
        f"torch {torch.__version__}, built for CUDA {torch.version.cuda}, cannot use it: {cause}. Update the driver "
        "(CUDA 13 needs 580 or later), or install a build of torch for an older CUDA from pytorch.org."
    )


def describe(device: torch.device, dtype: torch.dtype, count: int = 1) -> str:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        where = f"{count} × {card.name} ({card.total_memory / 2**30:.0f} GiB)"
    else:
        processes = f" in each of {count} processes" if count > 1 else ""
        where = f"the CPU (threads: {torch.get_num_threads()}{processes})"
    precision = "bf16" if dtype == torch.bfloat16 else "fp32"
    kernel = "plain matrix products" if (best := usable_kernels(device, dtype)[0]) == BLOCKED else best
    return f"Running on {where}, in {precision}, with {kernel} for attention."


def host_memory() -> int:
    return psutil.virtual_memory().total + psutil.swap_memory().total


def missing_compiler(device: torch.device) -> str | None:
    """What `torch.compile` would not find. Triton builds a C module at first use, and a CPU's kernels are C++."""
    variable, names = ("CC", ("gcc", "clang")) if device.type == "cuda" else ("CXX", ("g++",))
    if not any(map(shutil.which, [os.environ[variable]] if variable in os.environ else names)):
        return f"a compiler ({os.environ.get(variable, names[0])}): on Debian or Ubuntu, install build-essential"
    if not Path(sysconfig.get_config_h_filename()).with_name("Python.h").exists():
        return "Python's headers: on Debian or Ubuntu, install python3-dev"
    return None
