import pytest
import torch
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated

from cgpo_lightning.models.norms import RMSNorm, fuse_norms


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
