"""Where keys and values are stored, by page, and what a decode step needs to know to read them."""

import mmap
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cgpo_lightning.models.attention import Attention


@dataclass
class Step:
    """One new token in each of B rows."""

    positions: Tensor  # (B,)
    cells: Tensor
    """(B,) Where each new token is stored: its page's number times the page size, plus its place in the page."""
    table: Tensor
    """(B, width) The numbers of each row's pages, followed by the spare page's."""


class KVCache(ABC):
    """Each layer's store is made at its first write, on that layer's device and in its shape."""

    def __init__(self, page_size: int, capacity: int) -> None:
        self.page_size, self.capacity, self.pages = page_size, capacity + 1, 1  # one more for the spare page
        self.stores: dict[nn.Module, tuple[Tensor, ...]] = {}
        """Keys and values. The first axis of both is the page."""

    @abstractmethod
    def write(self, module: nn.Module, cells: Tensor, k: Tensor, v: Tensor) -> None:
        """Store (T, H, D) keys and values in (T,) cells."""

    @abstractmethod
    def attention(self, step: Step) -> Attention:
        """Attention for a step. It stores the new tokens' keys and values first."""

    def reserve(self, pages: int) -> bool:
        """Make room for the pages up to this number. Returns whether the stores have moved."""
        if pages < self.pages:
            return False
        self.pages, moved = min(self.capacity, max(64, 2 * pages)), False
        for module, stores in self.stores.items():  # a layer at a time, so that little is held twice
            if len(stores[0]) < self.pages:
                self.stores[module], moved = tuple(self._zeros(old, *old.shape[1:]) for old in stores), True
                for new, old in zip(self.stores[module], stores, strict=True):
                    new[: len(old)] = old
        return moved

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        for stores in self.stores.values():
            for store in stores:
                store.index_copy_(0, targets.to(store.device), store.index_select(0, sources.to(store.device)))

    def _zeros(self, like: Tensor, *shape: int) -> Tensor:
        """Whole pages are read, so they must be finite."""
        if not like.is_cpu:
            return like.new_zeros(self.pages, *shape)
        # The system's zero pages take no memory until they are written, so a CPU's store never has to move.
        size = self.capacity * torch.Size(shape).numel() * like.element_size()
        return torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=like.dtype).view(-1, *shape)
