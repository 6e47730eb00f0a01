"""Where a model comes from, and all that can be known about it without loading weights."""

import copy
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from huggingface_hub import hf_hub_download, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError, HTTPError
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    FineGrainedFP8Config,
    Mxfp4Config,
)
from transformers.utils import cached_file

from cgpo_lightning.errors import CGPOError, first_line, require, require_package
from cgpo_lightning.models.quantization import Quantization, import_bitsandbytes, quantization_config
from cgpo_lightning.storage.cache import digest, file_hash

RECIPE_FILE = "cgpo.json"
"""In an export: the template and the settings that it was trained with."""
_EXPANDED_AT_LOAD = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}
"""transformers cannot train in these, and would take their kernels from the hub."""
_IDENTIFYING_SUFFIXES = {".safetensors", ".bin", ".json", ".model", ".txt"}
_COMPANIONS = """config.json generation_config.json tokenizer.json tokenizer_config.json special_tokens_map.json
    added_tokens.json tokenizer.model spiece.model tekken.json vocab.json vocab.txt merges.txt chat_template.jinja
    chat_template.json preprocessor_config.json processor_config.json video_preprocessor_config.json LICENSE LICENSE.txt
    NOTICE"""


@dataclass(frozen=True)
class Placement:
    """Where and how a model runs."""

    device: torch.device
    dtype: torch.dtype
    spread: bool = False
    """Divide the layers over all visible GPUs."""


def fastest_dtype(device: torch.device) -> torch.dtype:
    """bf16 where the hardware has it. Emulated, it is many times slower than fp32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu.get_capabilities().get("avx512_bf16")
    return torch.bfloat16 if native else torch.float32


class ModelSource:
    """A hub id or a folder. A hub model is pinned to one commit at first use, so all its files belong together."""

    def __init__(self, name: str, revision: str | None = None, *, trust_remote_code: bool = False) -> None:
        """`name` may end in @ and a branch, tag or commit. `revision` is a commit that it has been pinned to before."""
        self._pinned, self.trust_remote_code = revision, trust_remote_code
        folder = Path(name).expanduser()
        self.local = folder.is_dir()
        name, _, self.requested = (name, "", "") if self.local else name.partition("@")
        require(
            not (self.requested and Path(name).expanduser().is_dir()),
            f"{name} is a folder, which has no revisions. Leave out @{self.requested}.",
        )
        self.name = str(folder.resolve()) if self.local else name

    @cached_property
    def revision(self) -> str | None:
        if self.local:
            folder = Path(self.name)
            require(
                not (folder / "adapter_config.json").exists(),
                f"{folder} holds an adapter. Merge it into its base model first (peft's merge_and_unload), so that "
                "the reference is the model that you start from.",
            )
            require(
                (folder / "config.json").exists(), f"{folder} has no config.json. Name a Hugging Face model folder."
            )
            return None
        with self._explained():
            return (
                self._pinned or Path(cached_file(self.name, "config.json", revision=self.requested or None)).parent.name
            )

    @cached_property
    def config(self) -> Any:
        with self._explained():
            return AutoConfig.from_pretrained(
                self.name, revision=self.revision, trust_remote_code=self.trust_remote_code
            )

    @cached_property
    def companions(self) -> list[Path]:
        """The files that belong with the weights, and that an export carries over."""
        names = _COMPANIONS.split()
        if self.trust_remote_code:  # the model's own code. transformers saves what that imports along with the weights.
            maps = str([self.json(name).get("auto_map") for name in ("config.json", "tokenizer_config.json")])
            names += [f"{module}.py" for module in sorted(set(re.findall(r"(\w+)\.\w+", maps)))]
        return [path for name in names if (path := self.file(name))]

    @cached_property
    def chat_template(self) -> Any:
        """As it is stored."""
        path = self.file("chat_template.jinja")
        return path.read_text(encoding="utf-8") if path else self.json("tokenizer_config.json").get("chat_template")

    @cached_property
    def tokenizer(self) -> Any:
        _ = self.config, self.companions  # fetched first, so that an outage cannot pass for a missing chat template
        with self._explained():
            tokenizer = AutoTokenizer.from_pretrained(
                self.name, revision=self.revision, trust_remote_code=self.trust_remote_code
            )
        ids = tokenizer.encode("the sum of 1 and 2", add_special_tokens=False)
        require(ids, f"{self.name} has no usable tokenizer. Save its tokenizer files beside the weights.")
        require(
            tokenizer.decode(ids) != "thesumof1and2",
            f"The tokenizer of {self.name} drops spaces with this release of transformers. Upgrade transformers.",
        )
        return tokenizer

    @property
    def _stored_method(self) -> str | None:
        return (getattr(self.config, "quantization_config", None) or {}).get("quant_method")

    @property
    def stored_quantization(self) -> str | None:
        """4bit, 8bit or another method's name, if the weights are stored so and stay so when they are loaded."""
        if self._stored_method == "bitsandbytes":
            return "4bit" if self.config.quantization_config.get("load_in_4bit") else "8bit"
        return None if self._stored_method in _EXPANDED_AT_LOAD else self._stored_method

    @property
    def vocabulary_size(self) -> int:
        return self.config.get_text_config().vocab_size

    @property
    def context_length(self) -> int:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None) or 2**20

    @cached_property
    def eos_ids(self) -> frozenset[int]:
        declared = (
            self.tokenizer.eos_token_id,
            self.json("generation_config.json").get("eos_token_id"),
            getattr(self.config.get_text_config(), "eos_token_id", None),
        )
        ids = [i for value in declared for i in (value if isinstance(value, list) else [value])]
        return frozenset(i for i in ids if i is not None and 0 <= i < self.vocabulary_size)

    def json(self, filename: str) -> dict[str, Any]:
        """One of the model's JSON files, or {} if it has none of that name."""
        path = self.file(filename)
        try:
            return dict(json.loads(path.read_bytes())) if path else {}
        except (ValueError, TypeError) as error:
            raise CGPOError(
                f"{path} is empty or is not valid JSON. Restore it, or download the model again."
            ) from error

    def file(self, filename: str) -> Path | None:
        """None only if the model is known to have no such file. transformers also takes an outage to mean that."""
        if self.local:
            return path if (path := Path(self.name, filename)).is_file() else None
        return _hub_file(self.name, filename, self.revision)

    @cached_property
    def folder(self) -> Path:
        """Where its files are, with the weights among them."""
        if self.local:
            return Path(self.name)
        self.load()
        return Path(cached_file(self.name, "config.json", revision=self.revision)).parent

    def identity(self, root: Path) -> str:
        """The hub commit, or a hash of the folder's weights, config and tokenizer."""
        if self.revision:
            return self.revision
        suffixes = _IDENTIFYING_SUFFIXES | ({".py"} if self.trust_remote_code else set())
        files = sorted(file for file in Path(self.name).iterdir() if file.suffix in suffixes)
        ignored = ("generation_config.json", RECIPE_FILE)
        return digest([(file.name, file_hash(file, root)) for file in files if file.name not in ignored])

    @property
    def _model_class(self) -> Any:
        wrapper = hasattr(self.config, "vision_config") and type(self.config) not in MODEL_FOR_CAUSAL_LM_MAPPING
        return AutoModelForImageTextToText if wrapper else AutoModelForCausalLM

    @cached_property
    def skeleton(self) -> Any:
        """The model's layers with no weights in them, for counting. Of a classifier, this is the backbone."""
        own_code = self.trust_remote_code and "AutoModelForCausalLM" in getattr(self.config, "auto_map", {})
        known = own_code or type(self.config) in self._model_class._model_mapping
        with self._explained(), torch.device("meta"):
            kind = self._model_class if known else AutoModel
            return kind.from_config(copy.deepcopy(self.config), trust_remote_code=self.trust_remote_code)

    def load(
        self,
        placement: Placement | None = None,
        *,
        quantization: Quantization | None = None,
        model_class: Any = None,
    ) -> Any:
        """The weights, in eval mode. With no placement they stay as stored, mapped from the disk and not copied."""
        model_class = model_class or self._model_class
        options: dict[str, Any] = {"dtype": placement.dtype if placement else "auto"}
        if placement and (placement.spread or quantization):
            require_package("accelerate", extra="small", purpose="Spreading or quantizing a model")
            options["device_map"] = "auto" if placement.spread else {"": placement.device}
        if quantization or hasattr(self.config, "quantization_config"):
            import_bitsandbytes()
        if self._stored_method in _EXPANDED_AT_LOAD:
            require(not quantization, f"{self.name} is stored in {self._stored_method}, so unset its quantization.")
            options["quantization_config"] = _EXPANDED_AT_LOAD[self._stored_method](dequantize=True)
        elif placement and quantization and quantization != self.stored_quantization:
            options["quantization_config"] = quantization_config(quantization, placement.dtype)
        with self._explained():
            model, info = model_class.from_pretrained(
                self.name,
                revision=self.revision,
                trust_remote_code=self.trust_remote_code,
                output_loading_info=True,
                use_kernels=False,  # by default, transformers would download code from the hub and run it
                **options,
            )
        require(
            not info["missing_keys"],
            f"{self.name} lacks the weights {', '.join(sorted(info['missing_keys'])[:4])} of a {type(model).__name__}, "
            "which would be left random. Name a checkpoint of that kind.",
        )
        for module in model.modules():
            if hasattr(module, "support_avx512bf16_for_cpu"):
                # bitsandbytes would repack 4-bit weights for good on an eval pass, which corrupts later gradients.
                module.support_avx512bf16_for_cpu = False
        return model.to(placement.device) if placement and "device_map" not in options else model

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except CGPOError:
            raise
        except (SafetensorError, EOFError, UnpicklingError) as error:
            raise CGPOError(
                f"A weights file of {self.name} is cut short or damaged ({first_line(error)[:120]}). Copy or download "
                "it again."
            ) from error
        except (OSError, ValueError, HTTPError, RuntimeError) as error:
            if getattr(error, "errno", None) or "memory" in str(error):  # a full disk, say: not the model's fault
                raise
            raise CGPOError(f"Cannot load the model {self.name}: {_cause(error)}") from error


@cache
def _hub_file(name: str, filename: str, commit: str | None) -> Path | None:
    cached = try_to_load_from_cache(name, filename, revision=commit)
    if cached is not None or is_offline_mode():
        return Path(cached) if isinstance(cached, str) else None
    try:
        return Path(hf_hub_download(name, filename, revision=commit))
    except (OSError, HTTPError) as error:
        if 404 in (getattr(getattr(e, "response", None), "status_code", None) for e in (error, error.__cause__)):
            return None
        raise CGPOError(
            f"Cannot fetch {filename} of {name} from the hub ({first_line(error.__cause__ or error)[:120]}). "
            "Run again once it answers. To use only what is cached, set HF_HUB_OFFLINE=1."
        ) from error


_DROPPED = re.compile("Consistency check failed|peer closed connection|CAS Client Error|File reconstruction error")


def _cause(error: Exception) -> str:
    text = str(error)
    if any(
        isinstance(e, HTTPError) and not isinstance(e, OSError) for e in (error, error.__cause__)
    ) or _DROPPED.search(text):
        return "the download was cut off. Check the network, and run again."
    if "trust_remote_code" in text:
        return "it comes with Python code of its own. If you trust that code, set trust_remote_code to true."
    if "valid git identifier" in text:
        return "it has no such revision. Check what follows the @."
    if "gated" in text:
        return "it is gated. Accept its terms on huggingface.co, then run `hf auth login`."
    if "couldn't connect" in text or "offline" in text:
        return "it is not cached, and the hub is out of reach or refused. Check the name and network, or name a folder."
    if isinstance(error, HFValidationError) or "valid model identifier" in text or "Repo id" in text:
        return "there is no such folder or hub model. Check the spelling; for a private one, run `hf auth login`."
    return f"{first_line(error)} Check the name and the model's files."
