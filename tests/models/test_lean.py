import weakref
from functools import partial

import pytest
import tiny
import torch
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated

from cgpo_lightning.models.lean import RMSNorm, fuse_norms, keeping_less


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("shape", [(1, 9, 16), (1, 9, 3, 16)])
def test_the_fused_norm_equals_the_models_own_in_values_and_gradients(dtype, tolerance, shape):
    torch.manual_seed(0)
    norm, x = LlamaRMSNorm(16, eps=0.3).to(dtype), torch.randn(shape, dtype=dtype, requires_grad=True)
    upstream = torch.randn_like(x)
    torch.nn.init.normal_(norm.weight)

    def run():
        out = norm(x)
        return out, *torch.autograd.grad(out, (x, norm.weight), upstream)

    expected = run()
    fuse_norms(norm)
    assert type(norm) is RMSNorm
    for ours, theirs in zip(run(), expected, strict=True):
        assert (ours - theirs).float().norm() < tolerance * theirs.float().norm()
    with torch.no_grad():  # the reference is scored so, and must match the policy
        without = norm(x)
    assert torch.equal(without, norm(x))


@pytest.mark.parametrize("kind", [Qwen3NextRMSNormGated, CohereLayerNorm, Gemma2RMSNorm])
def test_other_norms_are_left_alone(kind):
    fuse_norms(norm := kind(16))
    assert type(norm) is kind


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma2", "gpt2", "qwen2_moe"])
def test_keeping_less_changes_no_gradient(models, kind):
    model, pair = tiny.fast_model(models(kind)), tiny.make_pairs(1)[0]
    reading = model.continuations([pair["prefix_ids"]] * 2, [pair["chosen_ids"], pair["rejected_ids"]])
    expected = torch.autograd.grad(model(reading).sum(), [*model.parameters()])
    for block in model.blocks:
        block.forward = partial(keeping_less, block.forward)
    torch.testing.assert_close(
        torch.autograd.grad(model(reading).sum(), [*model.parameters()]), expected, atol=0, rtol=0
    )


def test_training_keeps_neither_norms_nor_activations_nor_their_products(llama):
    module, pair, storages = tiny.fit(llama, tiny.make_pairs(2), max_steps=1), tiny.make_pairs(1)[0], {}

    def watch(name, layer):
        layer.register_forward_pre_hook(lambda _, x: storages.update({name: weakref.ref(x[0].untyped_storage())}))

    block = module.policy.blocks[0]
    for name in ("input_layernorm", "self_attn.q_proj", "mlp.up_proj", "mlp.act_fn", "mlp.down_proj"):
        watch(name, block.get_submodule(name))
    graph = module.policy(module.policy.continuations([pair["prefix_ids"]], [pair["chosen_ids"]]))
    assert graph.requires_grad
    assert {name for name, storage in storages.items() if storage() is not None} == {"input_layernorm", "mlp.act_fn"}


def test_a_backward_pass_that_fails_leaks_nothing():
    def fail(_):
        raise MemoryError

    def forward(x):
        inner = x.exp()
        activated = torch.nn.functional.silu(inner)
        activated.register_hook(fail)
        return activated.sin().sum(), weakref.ref(inner.untyped_storage())

    loss, storage = keeping_less(forward, torch.ones(3, requires_grad=True))
    assert storage() is not None
    with pytest.raises(MemoryError):
        loss.backward()
    del loss
    torch.ones(1, requires_grad=True).sin().backward()  # the engine's queue lets go of the failed pass
    assert storage() is None
