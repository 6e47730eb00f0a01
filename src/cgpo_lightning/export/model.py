"""A Hugging Face folder that needs nothing from this package: the source's own files, with new weights."""

import shutil
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

lazy import torch
lazy from huggingface_hub import HfApi
lazy from huggingface_hub.errors import HTTPError
lazy from torch import Tensor

from cgpo_lightning.errors import CGPOError, first_line, require
from cgpo_lightning.storage.atomic import PARTIAL, atomic, merge_into, require_writable, write_json, write_text
from cgpo_lightning.storage.cache import cache_root
lazy from cgpo_lightning.checkpoints import read_meta, read_weights, require_intact
lazy from cgpo_lightning.export.card import write_card
lazy from cgpo_lightning.export.weights import write_weights
lazy from cgpo_lightning.models.source import ModelSource, Placement
lazy from cgpo_lightning.problems.chat_export import own_template
lazy from cgpo_lightning.problems.templates import Prompting
lazy from cgpo_lightning.sampling.responder import Responder
lazy from cgpo_lightning.training.model import TrainableModel
lazy from cgpo_lightning.training.sharding import full_tensor

_WEIGHT_FILES = [
    *(
        f"{stem}{part}.{end}"
        for stem, end in (("model", "safetensors"), ("pytorch_model", "bin"))
        for part in ("", "-*-of-*")
    ),
    *("model.safetensors.index.json", "pytorch_model.bin.index.json", "adapter/adapter_*"),
]
"""A push removes those that it does not replace, since a server would load an earlier index's shards."""
_LOCAL_PATHS = ("_name_or_path", "name_or_path", "tokenizer_file", "vocab_file", "special_tokens_map_file")


def export(
    checkpoint: str,
    output: str,
    policy: str | None = None,
    precision: Literal["bf16", "fp32"] | None = None,
    push_to_hub: str | None = None,
    private: bool = True,
) -> None:
    """Write a checkpoint as a Hugging Face model. One CPU process does it, however the model was trained.

    Args:
        checkpoint: A checkpoint's folder, such as RUN/checkpoints/step-100.ckpt.
        output: A new or empty folder.
        policy: Where the starting model is now, if it has moved since training.
        precision: By default, what the run computed in. Export in bf16 if the model will be served in bf16.
        push_to_hub: Also upload the export to this repository, given as owner/name.
        private: Set to false to push to a public repository.
    """
    path, folder = Path(checkpoint).expanduser(), Path(output).expanduser()
    require(
        private or push_to_hub, "private=false has no effect without push_to_hub. Name a repository, or leave it out."
    )
    require_free(folder)
    require_intact(path)
    record = read_meta(path)["cgpo"]
    dtype = {"bf16": torch.bfloat16, "fp32": torch.float32, None: getattr(torch, record["dtype"])}[precision]
    write_model(folder, source_of(record, path, policy), read_weights(path), record, dtype)
    print(f"Model: {folder}")
    if push_to_hub:
        print(f"Pushed to {push(folder, push_to_hub, private=private)}")


def push(folder: Path, repository: str, *, private: bool) -> str:
    api = HfApi()
    try:
        url = api.create_repo(repository, private=private, exist_ok=True)
        require(
            not private or api.model_info(url.repo_id).private,
            f"{repository} exists and is public. Name another, or add --private=false. The export is in {folder}.",
        )
        api.upload_folder(
            repo_id=url.repo_id,
            folder_path=folder,
            commit_message="Upload the trained model",
            delete_patterns=_WEIGHT_FILES,
        )
    except CGPOError:
        raise
    except (OSError, ValueError, HTTPError) as error:
        raise CGPOError(
            f"Cannot push to {repository} ({first_line(error)[:160]}). Check the name and the network, and run "
            f"`hf auth login` with a token that may write. The export is in {folder}."
        ) from error
    return str(url)


def source_of(record: dict[str, Any], checkpoint: Path, policy: str | None) -> ModelSource:
    """The model that a checkpoint was trained from. `policy` names it if it has moved."""
    trusted = record["options"].get("model.trust_remote_code", False)
    source = ModelSource(policy or record["policy"], revision=record["revision"], trust_remote_code=trusted)
    require(
        source.identity(cache_root(None)) == record["options"]["the policy's weights"],
        f"{source.name} is not the model that {checkpoint} was trained from. Give that one as the policy.",
    )
    return source


def export_model(model: TrainableModel, folder: Path) -> None:
    """Write a model that is in memory. With several ranks, all must call this."""
    ranks, weights = model.ranks, model.own_weights()
    gathered = (
        (name, full_tensor(w.detach() if model.mesh is None else w.detach().to(ranks.device)))
        for name, w in weights.items()
    )
    if ranks.rank == 0:
        trained = ((name, weight.to("cpu", torch.float32)) for name, weight in gathered)
        write_model(folder, model.source, trained, model.record, model.placement.dtype)
    for _ in gathered:  # the other ranks take part in gathering each weight
        pass
    ranks.gather(None)


def require_free(folder: Path) -> None:
    require(
        not folder.exists() or (folder.is_dir() and not any(folder.iterdir())),
        f"{folder} is not empty, and an export would replace it. Name a new folder.",
    )
    require_writable(folder, "Choose another folder.")


def write_model(
    folder: Path,
    source: ModelSource,
    trained: Iterable[tuple[str, Tensor]],
    record: dict[str, Any],
    dtype: torch.dtype,
) -> None:
    """Over an earlier export, this replaces that export's own files and leaves all others."""
    prompting = Prompting(**{field.name: record["options"].get(f"data.{field.name}") for field in fields(Prompting)})
    responder = Responder(source, prompting, Placement(torch.device("cpu"), dtype))
    earlier = folder.is_dir() and any(folder.iterdir())
    with TemporaryDirectory(PARTIAL, ".", folder.parent) if earlier else atomic(folder.absolute()) as scratch:
        write_weights(draft := Path(scratch), source, trained, record, dtype)
        _write_companions(draft, responder)
        write_card(draft, source, responder.prompter, record)
        if earlier:
            merge_into(draft, folder)


def _write_companions(folder: Path, responder: Responder) -> None:
    """The source's files as they are, but for the precision, the stop tokens and the chat template.

    Saving them anew through transformers would write a layout that its earlier releases misread.
    """
    source, template = responder.source, responder.prompter.as_chat_template()
    for path in source.companions:
        shutil.copyfile(path, folder / path.name)
    dtype = str(responder.placement.dtype).removeprefix("torch.")
    config = source.json("config.json")
    config.pop("quantization_config", None)  # an export's weights are dense
    for section in (
        config,
        *(value for name, value in config.items() if name.endswith("_config") and isinstance(value, dict)),
    ):
        named = [name for name in ("torch_dtype", "dtype") if name in section]
        section |= dict.fromkeys(named or (["torch_dtype"] if section is config else []), dtype)
    files = {"config.json": config, "tokenizer_config.json": source.json("tokenizer_config.json")}
    files["generation_config.json"] = source.json("generation_config.json") | {
        "eos_token_id": sorted(responder.stop_ids) or None
    }
    if (
        not template
        and isinstance(source.chat_template, str)
        and own_template(source.chat_template) != source.chat_template
    ):
        template = own_template(source.chat_template)  # the source is an export that was prompted in another way
    if template:
        write_text(folder / "chat_template.jinja", template)
        files["tokenizer_config.json"]["chat_template"] = template
        (folder / "chat_template.json").unlink(missing_ok=True)
    for name, content in files.items():
        if (public := {key: value for key, value in content.items() if key not in _LOCAL_PATHS}) != source.json(name):
            write_json(folder / name, public)
