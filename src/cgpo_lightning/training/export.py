"""Trained weights to a Hugging Face folder that needs nothing from this package."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from cgpo_lightning.errors import require
from cgpo_lightning.log import log
from cgpo_lightning.models.source import RECIPE_FILE, ModelSource, Placement
from cgpo_lightning.sampling.responder import Responder
from cgpo_lightning.storage.atomic import atomic, write_json, write_text
from cgpo_lightning.storage.cache import cache_root
from cgpo_lightning.training.checkpoints import read_meta, read_weights
from cgpo_lightning.training.model import TrainableModel, add_lora
from cgpo_lightning.training.sharding import full_tensor

_MOST_ROUNDING = 0.1  # of the adapters' effect on log-probabilities, for a merged model to be saved in bf16


def export(checkpoint: str, output: str, policy: str | None = None) -> None:
    """Write a checkpoint as a Hugging Face model. One CPU process does it, however the model was trained.

    Args:
        checkpoint: A checkpoint's folder, such as RUN/checkpoints/step-100.ckpt.
        output: A new or empty folder.
        policy: Where the starting model is now, if it has moved since training.
    """
    path, folder = Path(checkpoint).expanduser(), Path(output).expanduser()
    require_free(folder)
    record = read_meta(path)["cgpo"]
    source = source_of(record, path, policy)
    write_model(folder, source, read_weights(path, getattr(torch, record["dtype"])), record)
    print(f"Model: {folder}")


def source_of(record: dict[str, Any], checkpoint: Path, policy: str | None) -> ModelSource:
    """The model that a checkpoint was trained from. `policy` names it if it has moved."""
    source = ModelSource(policy or record["policy"], revision=record["revision"])
    require(
        source.identity(cache_root(None)) == record["options"]["the policy's weights"],
        f"{source.name} is not the model that {checkpoint} was trained from. Give that one as the policy.",
    )
    return source


def export_model(model: TrainableModel, record: dict[str, Any], folder: Path) -> None:
    """Write a model that is in memory. With several ranks, all must call this."""
    ranks, trained = model.ranks, {}
    for name, weight in model.own_weights().items():
        gathered = full_tensor(weight.detach().to(ranks.device, model.placement.dtype))
        if ranks.rank == 0:
            trained[name] = gathered.cpu()
    ranks.gather(None)
    if ranks.rank == 0:
        write_model(folder, model.source, trained, record)
    ranks.gather(None)


def require_free(folder: Path) -> None:
    require(
        not folder.exists() or (folder.is_dir() and not any(folder.iterdir())),
        f"{folder} is not empty, and an export would replace it. Name a new folder.",
    )


def write_model(folder: Path, source: ModelSource, trained: dict[str, Tensor], record: dict[str, Any]) -> None:
    """`trained` is in the compute dtype. The rest is read afresh, so nothing set up for training is carried over."""
    options, placement = record["options"], Placement(torch.device("cpu"), getattr(torch, record["dtype"]))
    model, responder = source.load(placement), Responder(source, options["data.template"], placement)
    with atomic(folder.absolute()) as draft:
        adapted = options["model.lora_rank"] and add_lora(
            model, options["model.lora_rank"], options["model.lora_alpha"]
        )
        shapes = {name: weight.shape for name, weight in model.named_parameters()}
        for name, weight in trained.items():
            require(
                shapes.get(name) == weight.shape,
                f"{source.name} has no weight {name} of shape {tuple(weight.shape)}, so an export cannot hold it. Save "
                "the changed model with `save_pretrained` first, and train from that folder.",
            )
            model.get_parameter(name).data = weight
        if adapted:
            adapted.peft_config["default"].base_model_name_or_path = _public(source.name)
            adapted.save_pretrained(draft / "adapter", save_embedding_layers=False)
            (draft / "adapter" / "README.md").unlink(missing_ok=True)
            model = _merged(adapted, placement.dtype, torch.tensor([record["probe_ids"]]))
        model.generation_config.eos_token_id = sorted(responder.stop_ids) or None
        if not model.generation_config.do_sample:  # many configs set these without it, which cannot be saved
            model.generation_config.update(temperature=None, top_p=None, top_k=None)
        model.save_pretrained(draft)
        tokenizer = ModelSource(source.name, revision=source.revision).tokenizer
        if not tokenizer.chat_template and not responder.prompter.template.chat:
            tokenizer.chat_template = responder.prompter.as_chat_template()
        tokenizer.save_pretrained(draft)
        recipe = {name: _public(value) for name, value in options.items()}
        recipe = {
            "template": responder.prompter.name,
            "policy": _public(source.name),
            "step": record["step"],
            "recipe": recipe,
        }
        write_json(draft / RECIPE_FILE, recipe)
        write_text(draft / "README.md", _card(recipe, from_hub=not source.local))


def add_outcome_to_card(folder: Path, outcome: str) -> None:
    head, _, rest = (folder / "README.md").read_text(encoding="utf-8").partition("\n## ")
    rest = rest.partition("\n## ")[2] if rest.startswith("Outcome") else rest
    write_text(folder / "README.md", f"{head}\n## Outcome\n\n{_literal(outcome)}\n## {rest}")


@torch.no_grad()
def _merged(adapted: Any, dtype: torch.dtype, probe: Tensor) -> Any:
    """Merge in fp32, and go back to bf16 only if that keeps what the adapters learned."""

    def logprobs(model: Any) -> Tensor:
        return model(input_ids=probe[:, :-1]).logits[0].float().log_softmax(-1).gather(1, probe[0, 1:, None])

    for weight in adapted.parameters():  # not the buffers, which keep their own dtype
        weight.data = weight.data.float()
    trained = logprobs(adapted.eval())
    with adapted.disable_adapter():
        effect = (logprobs(adapted) - trained).abs().mean()
    model = adapted.merge_and_unload()
    require((logprobs(model) - trained).abs().mean() < 1e-2, "The merged model does not match the trained adapters.")
    if dtype != torch.float32:
        with _rounded(model, dtype):
            rounding = (logprobs(model) - trained).abs().mean()
        if rounding > _MOST_ROUNDING * effect:
            log.info(
                "The merged model stays in fp32: bf16 would blur an update of %.2g nats by %.2g.", effect, rounding
            )
        else:
            for weight in model.parameters():
                weight.data = weight.data.to(dtype)
    return model


@contextmanager
def _rounded(model: Any, dtype: torch.dtype) -> Iterator[None]:
    """Round each layer's weight only while it runs: a second copy of a large model may not fit."""
    exact: list[Tensor] = []

    def before(module: Any, _: Any) -> None:
        exact.append(module.weight.data)
        module.weight.data = module.weight.data.to(dtype).float()

    def after(module: Any, *_: Any) -> None:
        module.weight.data = exact.pop()

    layers = [module for module in model.modules() if isinstance(getattr(module, "weight", None), Tensor)]
    hooks = [hook for m in layers for hook in (m.register_forward_pre_hook(before), m.register_forward_hook(after))]
    yield
    for hook in hooks:
        hook.remove()


def _public(value: Any) -> Any:
    """Exports get published, so a local path is cut to its last part."""
    if isinstance(value, dict):
        return {name: _public(item) for name, item in value.items()}
    return Path(value).name if isinstance(value, str) and value.startswith(("/", "~", "./", "../")) else value


def _literal(text: str) -> str:
    """Indented, Markdown shows any text as it is."""
    return "".join(f"    {line}\n" for line in text.splitlines())


def _card(recipe: dict[str, Any], *, from_hub: bool) -> str:
    header = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["cgpo", "dpo"]}
    settings = {name: recipe[name] for name in ("policy", "template", "step")} | recipe["recipe"]
    return (
        f"---\n{yaml.safe_dump(header | ({'base_model': recipe['policy']} if from_hub else {}))}---\n\n"
        "# A model trained with cgpo_lightning\n\n"
        "The method is [CGPO](https://arxiv.org/abs/2510.11104). Load the model with "
        "`AutoModelForCausalLM.from_pretrained`, and prompt it with the template below.\n\n"
        f"## Recipe\n\n{_literal(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))}"
    )
