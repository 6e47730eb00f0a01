"""Weights in 4 or 8 bits, by bitsandbytes."""

import sys
from contextlib import suppress
from importlib import import_module
from typing import Any, Literal

lazy import torch
lazy from transformers import BitsAndBytesConfig

from cgpo_lightning.errors import require_package
lazy from cgpo_lightning.models.substitution import filled

Quantization = Literal["4bit", "8bit"]


def import_bitsandbytes() -> None:
    """Call this before anything that may import it. If it finds `kernels`, it runs code that it takes from the hub."""
    with filled([(sys.modules, "kernels", None)]), suppress(ImportError):
        import_module("bitsandbytes")


def quantization_config(quantization: Quantization, dtype: torch.dtype) -> Any:
    require_package("bitsandbytes", extra="small", purpose="Quantization")
    heads = ["lm_head", "embed_out", "score", "classifier"]
    if quantization == "8bit":
        return BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=heads)
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype, llm_int8_skip_modules=heads
    )
