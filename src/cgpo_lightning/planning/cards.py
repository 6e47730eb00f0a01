"""The devices that a plan can be made for."""

import re
from dataclasses import dataclass

import torch

from cgpo_lightning.errors import require
from cgpo_lightning.models.devices import default_device, host_memory
from cgpo_lightning.models.footprint import GIB
from cgpo_lightning.models.memory import free_memory


@dataclass(frozen=True)
class Card:
    name: str
    gib: float
    """The memory that is free for one process."""
    tflops: float
    """The maker's peak for dense bf16 products."""
    gb_per_second: float

    @property
    def is_cpu(self) -> bool:
        return self.name == "cpu"


CARDS = {
    card.name: card
    for card in (
        Card("b200", 177.5, 2250, 8000),
        Card("h200", 139.2, 989, 4800),
        Card("h100", 78.6, 989, 3350),
        Card("a100-80", 78.6, 312, 2039),
        Card("a100-40", 39.0, 312, 1555),
        Card("l40s", 43.9, 362, 864),
        Card("a6000", 47.0, 155, 768),
        Card("a10", 21.7, 125, 600),
        Card("l4", 21.7, 121, 300),
        Card("rtx5090", 30.8, 210, 1792),
        Card("rtx4090", 23.1, 165, 1008),
        Card("rtx3090", 23.2, 71, 936),
    )
}


def find_card(name: str | None) -> Card:
    """The named card, or else the device at hand. An unknown GPU at hand is given the speed of an A100."""
    if name and name.lower() != "cpu":
        require(name.lower() in CARDS, f"--gpu={name} is not a known card. Use one of cpu, {', '.join(CARDS)}.")
        return CARDS[name.lower()]
    if name or (device := default_device()).type == "cpu":
        threads = torch.get_num_threads()
        return Card("cpu", host_memory() / GIB, 0.4 * threads, min(200, 20 * threads))
    name = torch.cuda.get_device_name(device)
    words = re.findall(r"[a-z]+\d+s?", name.lower().replace("rtx ", "rtx").replace("rtxa", "a"))
    like = next((card for card in CARDS.values() if card.name.partition("-")[0] in words), CARDS["a100-80"])
    return Card(name, free_memory(device) / GIB, like.tflops, like.gb_per_second)
