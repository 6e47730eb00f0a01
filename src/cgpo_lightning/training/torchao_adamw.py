"""torchao's 8-bit AdamW, with seeded rounding and with state that follows FSDP's shards."""

from typing import Any

import torch
from torch import Tensor, nn
from torchao.optim import AdamW8bit

from cgpo_lightning.storage.cache import derive_seed
from cgpo_lightning.training.ranks import run_seed
from cgpo_lightning.training.sharding import local_shard


class ShardwiseAdamW8bit(AdamW8bit):
    """Each rank updates its own shards as plain tensors, since the 8-bit state fails on bf16 inside a DTensor."""

    def empty_state(self, weight: Tensor, key: str) -> Tensor:
        """What a checkpoint's `exp_avg` or `exp_avg_sq` of this rank is read into."""
        return self._new_buffer(local_shard(weight.detach()), signed=key == "exp_avg")

    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        groups, state = self.param_groups, self.state  # type: ignore[has-type]
        shards = {w: nn.Parameter(local_shard(w.detach())) for g in groups for w in g["params"] if w.grad is not None}
        for weight, shard in shards.items():
            shard.grad = local_shard(weight.grad)
        finished = max((int(values.get("step", 0)) for values in state.values()), default=0)
        self.param_groups = [
            group | {"params": [shards[w] for w in group["params"] if w in shards]} for group in groups
        ]
        self.state = {shard: state[weight] for weight, shard in shards.items()}
        try:
            with torch.random.fork_rng(devices={weight.device for weight in shards if weight.is_cuda}):
                torch.manual_seed(derive_seed(run_seed(), "rounding", finished))  # so that a resumed run rounds alike
                super().step()
        finally:
            self.param_groups, self.state = groups, state
        return loss
