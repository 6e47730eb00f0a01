"""A Responder whose tokens come from a server."""

from functools import cached_property
from pathlib import Path
from typing import Any

from cgpo_lightning.errors import require
from cgpo_lightning.log import log
from cgpo_lightning.sampling import probe
from cgpo_lightning.sampling.client import Client
from cgpo_lightning.sampling.interface import Sampler
from cgpo_lightning.sampling.responder import Responder
from cgpo_lightning.sampling.server import REQUESTS_IN_FLIGHT, ServerSampler
from cgpo_lightning.storage.cache import digest, entry


class RemoteResponder(Responder):
    """For building. The policy is loaded here too, to check the server and to compute the confidences."""

    def __init__(self, url: str, cache: Path, *arguments: Any, served_name: str | None = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        name, connections = served_name or self.source.name, self.slots or REQUESTS_IN_FLIGHT
        self.client, self.cache = Client(url, name, self.source.vocabulary_size, connections), cache
        if (limit := self.client.max_length or self.max_length) < self.max_length:
            log.info("The server takes %s tokens of prompt and response, which is the limit here.", f"{limit:,}")
            self.max_length = limit

    def identity(self, cache: Path) -> tuple[object, ...]:
        return *super().identity(cache), "drawn by a server"

    @cached_property
    def sampler(self) -> Sampler:
        self.check()
        return ServerSampler(self.client, lambda: self.model, self.check, self.slots)

    def confirm(self) -> None:
        if "sampler" in vars(self):
            self.check()

    def check(self) -> None:
        memo = entry(self.cache, "probes") / digest(self.client.url, str(self.placement.dtype), self.quantization)
        remedy = f"Serve {self.source.name} there, unquantized, and run again. With `fit`, add --ckpt_path=last."
        probe.require_same_weights(self.client, self.model, self._probe_prompts, memo, remedy)

    @cached_property
    def _probe_prompts(self) -> list[list[int]]:
        """In the model's own chat template, since the task's template may need columns that these questions lack."""
        chats = [[{"role": "user", "content": question}] for question in probe.QUESTIONS]
        if not self.tokenizer.chat_template:
            return [self.tokenizer.encode(question) for question in probe.QUESTIONS]
        return [self.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]


class WeightlessResponder(RemoteResponder):
    """For `evaluate`, which has only the tokenizer and the config, and so knows the server's model by its name."""

    @cached_property
    def _first_answers(self) -> probe.Answers:
        client = self.client
        require(
            client.named,
            f"The server {client.url} serves {', '.join(card['id'] for card in client.listed)}, and not "
            f"{client.model}. If that is the same model, give its name there as --server_model.",
        )
        return probe.ask(client, self._probe_prompts)

    def identity(self, cache: Path) -> tuple[object, ...]:
        """A name can be given to new weights, so cached responses are reused only if the probe comes out the same."""
        return self._first_answers, sorted(self.stop_ids), self.max_length, *self.prompter.stops

    @property
    def precision(self) -> str:
        return "the server's"

    def check(self) -> None:
        require(
            probe.distance(self._first_answers, probe.ask(self.client, self._probe_prompts)) <= probe.TOLERANCE,
            f"The server {self.client.url} has changed its weights during this evaluation. Run the command again.",
        )
