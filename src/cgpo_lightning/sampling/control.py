"""Giving vLLM or SGLang new weights, and putting it to sleep so that training can have its GPU."""

from functools import cached_property
from pathlib import Path

from cgpo_lightning.errors import require
from cgpo_lightning.sampling.client import Client

NEEDS = "It must be SGLang, or vLLM that was started with VLLM_SERVER_DEV_MODE=1."


class ServerControl:
    def __init__(self, url: str, *, sleeps: bool) -> None:
        self.client, self.sleeps = Client(url, model="", vocabulary=0, connections=0), sleeps

    @cached_property
    def takes_weights(self) -> bool:
        takes = self.client.is_sglang or self.client.has_route("/is_sleeping")
        require(takes or not self.sleeps, f"{self.client.url} cannot do what data.server_sleeps asks. {NEEDS}")
        return takes

    def serve(self, folder: Path) -> None:
        """Wake the server, have it read the model in `folder`, and clear what it cached with the earlier weights."""
        order, path = self.client.order, str(folder.absolute())
        if self.client.is_sglang:
            if self.sleeps:
                order("/resume_memory_occupation")
            order("/update_weights_from_disk", {"model_path": path, "flush_cache": True})
            return
        if self.sleeps:  # the KV cache comes back last, since loading needs the room
            order("/wake_up?tags=weights")
        order("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}})
        if self.sleeps:
            order("/wake_up?tags=kv_cache")
        order("/reset_prefix_cache")

    def sleep(self) -> None:
        """It forgets its weights."""
        self.client.order("/release_memory_occupation" if self.client.is_sglang else "/sleep?level=2")
