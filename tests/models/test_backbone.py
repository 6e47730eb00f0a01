import sys
from pathlib import Path
from unittest.mock import MagicMock

import flash_stand_in
import pytest
import tiny
import torch
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from torch.utils._python_dispatch import TorchDispatchMode

from cgpo_lightning.errors import CGPOError
from cgpo_lightning.models import backbone
from cgpo_lightning.models.attention import BLOCKED, FLASH_ATTN, TORCH_FLASH
from cgpo_lightning.models.source import ModelSource


def logprobs(model, pairs):
    prefixes = [pair["prefix_ids"] for pair in pairs for _ in range(2)]
    branches = [pair[side] for pair in pairs for side in ("chosen_ids", "rejected_ids")]
    return model.branch_logprobs(model.continuations(prefixes, branches)).view(-1, 2)


@pytest.mark.parametrize("kernel", [BLOCKED, TORCH_FLASH, FLASH_ATTN])
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2"])
def test_every_kernel_equals_unshared_sequences_and_leaks_nothing(models, monkeypatch, kernel, kind):
    # Packed sequences must not see each other.
    flash_stand_in.install(monkeypatch, kernel)
    fast, plain, pairs = tiny.fast_model(models(kind)), tiny.plain_model(models(kind)), tiny.make_pairs(12)
    assert fast.kernel == ("plain" if (kind, kernel) == ("gemma2", TORCH_FLASH) else kernel)
    actual, expected = logprobs(fast, pairs), tiny.plain_logprobs(plain, pairs)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-5)
    (actual.sum() + expected.sum()).backward()
    gradients = [{name: w.grad for name, w in model.named_parameters()} for model in (fast.hf, plain)]
    assert tiny.relative_error(*gradients) < 1e-4

    pairs[3]["chosen_ids"] = [token ^ 1 for token in pairs[3]["chosen_ids"]]
    assert ((logprobs(fast, pairs) - actual).abs() > 1e-3).nonzero().tolist() == [[3, 0]]


@pytest.mark.parametrize(
    ("kind", "removed"),
    [
        ("mistral", "window"),
        ("qwen2_moe", "window"),
        ("gemma2", "window"),
        ("gemma2", "attention cap"),
        ("gemma2", "final cap"),
    ],
)
def test_the_comparison_notices_a_missing_window_or_soft_cap(models, kind, removed):
    fast, pairs = tiny.fast_model(models(kind)), tiny.make_pairs(6)
    expected = tiny.plain_logprobs(tiny.plain_model(models(kind)), pairs)
    assert fast.on_tree and (logprobs(fast, pairs) - expected).abs().max() < 1e-3
    if removed == "final cap":
        fast.hf.config.final_logit_softcapping = None
    if removed == "window":
        fast.hf.config.sliding_window = 0
    for block in fast.blocks:
        if removed != "final cap":
            setattr(block.self_attn, *(("cgpo_window", 0) if removed == "window" else ("attn_logit_softcapping", None)))
    assert (logprobs(fast, pairs) - expected).abs().max() > 0.1


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("lfm2", {}, "it has conv layers"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "its RoPE depends"),
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 1, "head_dim": 8}, "its attention has sinks"),
        ("llama", {"sliding_window": 400}, "a probe differs"),  # in the config, but Llama does not apply it
    ],
)
def test_a_model_that_the_tree_would_get_wrong_takes_the_plain_path(models, capsys, kind, options, reason):
    folder, pairs = models(kind, **options), tiny.make_pairs(4)
    fast = tiny.fast_model(folder)
    assert not fast.on_tree and reason in capsys.readouterr().out
    torch.testing.assert_close(
        logprobs(fast, pairs), tiny.plain_logprobs(tiny.plain_model(folder), pairs), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(("kind", "options"), [("llama", {"head_dim": 320}), ("gemma2", {})])
def test_what_a_flash_kernel_cannot_take_stays_on_the_tree(models, monkeypatch, kind, options):
    monkeypatch.setattr(backbone, "usable_kernels", lambda *_: [TORCH_FLASH, BLOCKED])
    assert tiny.fast_model(models(kind, **options)).kernel == BLOCKED


def test_the_private_flash_operator_takes_what_it_is_given():
    schema = torch.ops.aten._flash_attention_forward.default._schema
    positional = "query key value cum_seq_q cum_seq_k max_q max_k dropout_p is_causal return_debug_mask"
    assert [one.name for one in schema.arguments if not one.kwarg_only] == positional.split()
    assert {"scale", "window_size_left", "window_size_right", "seqused_k"} <= {one.name for one in schema.arguments}


def test_one_ranks_doubt_puts_all_on_the_plain_path(llama):
    others = iter([True, False])  # their weights are finite, and their config rules out the tree
    model = backbone.LanguageModel(ModelSource(llama).load(tiny.FP32), tiny.FP32).choose_path(lambda _: next(others))
    assert not model.on_tree and logprobs(model, tiny.make_pairs(2)).isfinite().all()


def test_a_long_prefix_makes_no_tensor_of_tokens_by_tokens_or_by_vocabulary(models):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    shape = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "hidden_size": 8}
    model = tiny.fast_model(models("llama", max_position_embeddings=40_000, vocab_size=20_000, **shape))
    pair = {"prefix_ids": torch.randint(300, (32_000,)).tolist(), "chosen_ids": [5, 6], "rejected_ids": [7, 8]}
    with Largest() as largest:
        logprobs(model, [pair, pair | {"prefix_ids": pair["prefix_ids"][:24] + [9] * 99}]).sum().backward()
    assert largest.elements < 32_000 * 500
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_weights_for_sharding_are_mapped_from_the_file_and_not_copied(models):
    model = ModelSource(models("llama", dtype=torch.bfloat16)).load()
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if line.endswith(".safetensors")]
    mapped = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    assert all(any(weight.data_ptr() in span for span in mapped) for weight in model.parameters())


def test_a_model_that_is_not_there_is_explained():
    with pytest.raises(CGPOError, match="hub is out of reach"):
        _ = ModelSource("nobody/nothing").config
    with pytest.raises(CGPOError, match="no such folder"):
        _ = ModelSource("./no/such/folder").config


@pytest.mark.parametrize(("kind", "remedy"), [(GatedRepoError, "it is gated"), (RepositoryNotFoundError, "spelling")])
def test_a_gated_or_misspelt_hub_model_gets_its_remedy(monkeypatch, kind, remedy):
    def refuse(*_, **__):
        raise kind("refused", response=MagicMock())

    monkeypatch.setattr("transformers.utils.hub._get_cache_file_to_return", lambda *_, **__: None)
    monkeypatch.setattr("huggingface_hub.file_download._hf_hub_download_to_cache_dir", refuse)
    with pytest.raises(CGPOError, match=remedy):
        _ = ModelSource("owner/name").config
