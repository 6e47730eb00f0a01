"""The `model` section of a config."""

import math
from dataclasses import dataclass
from typing import Literal

from cgpo_lightning.errors import AUTO, require, require_package
from cgpo_lightning.models.source import Quantization


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    trust_remote_code: bool = False
    """Let the policy run Python code that comes with it."""
    beta: float = 0.1
    """The β of the DPO loss. Raising it holds the model nearer to the one that it started from."""
    learning_rate: float = AUTO
    """The peak rate. With no reward, the recipe chooses it by the model's width, and --print_config shows it. With a
    reward it is the paper's 5e-7, or 1e-5 with LoRA."""
    schedule: Literal["cosine", "constant"] = "cosine"
    """What follows the warm-up."""
    warmup_ratio: float = AUTO
    """The share of steps over which the rate rises from 0. By default 0.1 with a reward, and else 0.02."""
    weight_decay: float = 0.0
    """AdamW's, on matrices only."""
    nll_weight: float = AUTO
    """The weight of a chosen branch's negative log-likelihood per token. By default 0 with a reward, and else 1."""
    label_smoothing: float = 0.0
    """The assumed share of pairs whose preference is wrong."""
    reference: Literal["cached", "resident"] = "cached"
    """cached scores each pair once, before training. resident keeps a frozen copy in memory and scores each step."""
    optimizer: Literal["adamw", "adamw_8bit", "adamw_8bit_stochastic"] = "adamw"
    """The first two update fp32 weights. The last keeps them in bf16, and rounds its updates at random."""
    lora_rank: int = 0
    """Train adapters of this rank on all linear layers. 0 trains the whole model."""
    lora_alpha: float | None = None
    """The adapters' scale is lora_alpha / lora_rank. By default, twice the rank."""
    quantization: Quantization | None = None
    """With LoRA, hold the frozen weights in 4 or 8 bits (QLoRA)."""
    activation_checkpointing: bool = False
    """Keep only each block's input, and compute the rest again in the backward pass."""
    token_budget: int | None = None
    """Tokens in a micro-batch. It changes memory and speed, not the result. By default, what fits the memory."""
    compile: bool | None = None
    """Compile each block. By default, on CUDA."""

    def __post_init__(self) -> None:
        papers = {"learning_rate": 1e-5 if self.lora_rank else 5e-7, "warmup_ratio": 0.1, "nll_weight": 0.0}
        for name in (name for name in papers if getattr(self, name) is None):
            object.__setattr__(self, name, papers[name])
        for name in ("beta", "learning_rate", "lora_alpha", "token_budget"):
            value = getattr(self, name)
            require(value is None or 0 < value < math.inf, f"model.{name}={value} must be above 0.")
        for name in ("weight_decay", "nll_weight", "lora_rank"):
            require(0 <= getattr(self, name) < math.inf, f"model.{name}={getattr(self, name)} must be 0 or more.")
        require(
            0 <= self.warmup_ratio <= 1, f"model.warmup_ratio={self.warmup_ratio} must be from 0 to 1, such as 0.1."
        )
        require(
            0 <= self.label_smoothing < 0.5,
            f"model.label_smoothing={self.label_smoothing} must be from 0 to under 0.5.",
        )
        require(
            self.lora_rank or not self.quantization,
            f"model.quantization={self.quantization} freezes the weights. Set model.lora_rank too, such as 16.",
        )
        if self.lora_rank:
            require_package("peft", extra="small", purpose="model.lora_rank")

    @property
    def stochastic(self) -> bool:
        return self.optimizer == "adamw_8bit_stochastic"

    def compiles_on(self, device_type: str) -> bool:
        return device_type == "cuda" and not self.quantization if self.compile is None else self.compile
