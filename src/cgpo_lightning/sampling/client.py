"""The requests and replies of vLLM, SGLang and llama.cpp's server."""

import os
import re
import uuid
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import urllib3

from cgpo_lightning.errors import CGPOError, first_line, require
from cgpo_lightning.sampling.interface import Decoding

KEY_VARIABLE = "CGPO_SERVER_KEY"
RETRY = urllib3.Retry(
    total=10,  # with these pauses, about three minutes
    backoff_factor=1,
    backoff_max=30,
    backoff_jitter=1,
    status_forcelist=(408, 429, 500, 502, 503, 504),
    allowed_methods=None,
    raise_on_status=False,
)
_TIMEOUT = urllib3.Timeout(connect=10, read=3600)
_MOST_STOPS = 4  # vLLM refuses more. The others are found in the reply.
_UNFILTERED = {  # a server would otherwise take these from its own defaults, or from the model's generation config
    **{"top_k": -1, "min_p": 0.0, "presence_penalty": 0.0, "frequency_penalty": 0.0, "repetition_penalty": 1.0},
    **{
        "repeat_penalty": 1.0,
        "mirostat": 0,
        "dynatemp_range": 0.0,
        "samplers": ["temperature", "top_p"],
    },  # llama.cpp's
}


def check_url(url: str, option: str) -> None:
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    require(usable, f"{option} must be a URL, such as http://localhost:8000.")
    require(
        not (parts.username or parts.password or parts.query or parts.fragment),
        f"{option} would be stored with the run, so it cannot hold a password or a query. Put a key in {KEY_VARIABLE}.",
    )


class Client:
    def __init__(self, url: str, model: str, vocabulary: int, connections: int) -> None:
        """`model` picks among the models that the server lists."""
        self.url, self.model, self.vocabulary = url.rstrip("/").removesuffix("/v1"), model, vocabulary
        key = os.environ.get(KEY_VARIABLE, "").strip()
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._http = urllib3.PoolManager(maxsize=connections + 1, headers=headers, timeout=_TIMEOUT)
        self._outage = False

    @cached_property
    def listed(self) -> list[dict[str, Any]]:
        models = self._ask("/v1/models", retry=RETRY.new(connect=2)).get("data")  # a wrong URL should fail soon
        require(models, f"{self.url} lists no models at /v1/models. Name an OpenAI-compatible server.")
        return models

    @cached_property
    def named(self) -> dict[str, Any] | None:
        """The listed model that has our model's name."""
        for card in self.listed:
            names = [card["id"], card.get("root") or card["id"], *card.get("aliases", ())]
            if any(self.model in (name, str(Path(name).resolve())) for name in names):
                return card
        return None

    @property
    def is_sglang(self) -> bool:
        return self.listed[0].get("owned_by") == "sglang"

    @property
    def max_length(self) -> int | None:
        """The most tokens of a prompt and its response. SGLang keeps one place of its context free."""
        card = self.named or self.listed[0]
        return card.get("max_model_len") and card["max_model_len"] - self.is_sglang

    def has_route(self, path: str) -> bool:
        return self._request("GET", path).status == 200

    def order(self, path: str, body: dict[str, Any] | None = None) -> None:
        """For routes whose reply is empty, or says only whether they succeeded."""
        reply = self._request("POST", path, body or {})
        require(reply.status == 200 and not re.search(rb'"success":\s*false', reply.data), self._failure(path, reply))

    def generate(self, prompt: list[int], limit: int, seed: int, decoding: Decoding) -> list[int]:
        options = {"temperature": decoding.temperature, "top_p": decoding.top_p, "seed": seed % (2**31 - 1)}
        options |= {"stop": list(decoding.stops[:_MOST_STOPS]), "stop_token_ids": sorted(decoding.stop_ids)}  # type: ignore[dict-item]
        return self._complete(prompt, limit, options)[0]

    def greedy(self, prompt: list[int], limit: int) -> tuple[list[int], list[float]]:
        """The ids and their log-probabilities. The server's prefix cache is bypassed, since it changes the rounding."""
        options = {"temperature": 0, "top_p": 1.0, "logprobs": 1, "cache_prompt": False, "cache_salt": uuid.uuid4().hex}
        ids, reply = self._complete(prompt, limit, options)
        if "completion_probabilities" in reply:  # llama.cpp leaves out a token that ends inside a character
            entries = reply["completion_probabilities"]
            count = next((n for n, entry in enumerate(entries) if entry["id"] != ids[n]), len(entries))
            return ids[:count], [entry["logprob"] for entry in entries[:count]]
        logprobs = (reply.get("logprobs") or {}).get("token_logprobs") or []
        require(len(logprobs) == len(ids), f"{self.url} gives no log-probabilities, so its model cannot be checked.")
        return ids, logprobs

    def take_outage(self) -> bool:
        """Whether a connection has failed since the last call of this."""
        outage, self._outage = self._outage, False
        return outage

    def _complete(self, prompt: list[int], limit: int, options: dict[str, Any]) -> tuple[list[int], dict[str, Any]]:
        card = self.named or self.listed[0]
        body = {"model": card["id"], "prompt": prompt, "max_tokens": limit, **_UNFILTERED, **options}
        if card.get("owned_by") == "llamacpp":  # only its own route returns every token's id
            reply = self._ask("/completion", body | {"return_tokens": True})
            ids = reply.get("tokens")
            require(
                not reply.get("truncated"),
                f"A sequence of up to {len(prompt) + limit:,} tokens does not fit the context of {self.url}. Start it "
                "with a larger --ctx-size, or lower max_new_tokens.",
            )
        else:
            reply = (self._ask("/v1/completions", body | {"return_token_ids": True}).get("choices") or [{}])[0]
            ids = reply.get("token_ids")
        require(
            ids and all(type(token) is int and 0 <= token < self.vocabulary for token in ids),
            f"{self.url} did not answer with token ids of {self.model}. It must serve that model, and take "
            "`return_token_ids`, as current releases of vLLM and SGLang do.",
        )
        return ids[:limit], reply

    def _ask(self, path: str, body: dict[str, Any] | None = None, retry: urllib3.Retry | None = None) -> Any:
        reply = self._request("POST" if body else "GET", path, body, retry)
        with suppress(ValueError):
            if reply.status == 200 and isinstance(answer := reply.json(), dict):
                return answer
        raise CGPOError(self._failure(path, reply))

    def _request(
        self, method: str, path: str, body: Any = None, retry: urllib3.Retry | None = None
    ) -> urllib3.BaseHTTPResponse:
        try:  # a redirect is not followed, since it would take the problems to another address
            reply = self._http.request(method, self.url + path, json=body, retries=retry or RETRY, redirect=False)
        except urllib3.exceptions.HTTPError as error:
            raise CGPOError(
                f"The server {self.url} does not answer ({first_line(getattr(error, 'reason', error))[-120:]}). "
                "Finished shards are kept. Once it answers, the same command goes on from them."
            ) from error
        self._outage |= any(attempt.status != 429 for attempt in (reply.retries.history if reply.retries else ()))
        require(reply.status not in (401, 403), f"The server {self.url} refuses access. Set its key in {KEY_VARIABLE}.")
        return reply

    def _failure(self, path: str, reply: urllib3.BaseHTTPResponse) -> str:
        return (
            f"{self.url}{path} answered with status {reply.status}: {reply.data[:300].decode(errors='replace')!r}. "
            "Check the URL and the server's log. Finished shards are kept."
        )
