import pytest
import torch
from torch import nn

from cgpo_lightning.models.cpu import linear as cpu_linear
from cgpo_lightning.models.head import Head


@pytest.mark.parametrize(("softcap", "temperature", "bias"), [(0.0, 1.0, False), (2.0, 0.7, True)])
def test_chunked_logprobs_equal_a_full_softmax_in_values_and_gradients(softcap, temperature, bias):
    torch.manual_seed(0)
    linear, states = nn.Linear(8, 1300, bias=bias), torch.randn(2100, 8, requires_grad=True)  # three chunks
    head, targets, upstream = Head(linear, softcap), torch.randint(1300, (2100,)), torch.randn(2100)
    actual = head.logprobs(states, targets, temperature)
    expected = (head.logits(states) / temperature).log_softmax(-1)[range(2100), targets]
    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad(out, [states, *linear.parameters()], upstream) for out in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_a_long_sum_from_bf16_logits_is_as_exact_as_fp64():
    # Low-precision sums give coarse rewards.
    torch.manual_seed(0)
    linear, targets = nn.Linear(4, 5000, bias=False).bfloat16(), torch.randint(5000, (500,))
    states = torch.eye(4).bfloat16()[torch.randint(4, (500,))] * 16  # so that the logits are exact in any order
    logprobs = Head(linear).logprobs(states, targets)
    assert logprobs.dtype == torch.float32
    exact = linear(states).double().log_softmax(-1)[range(500), targets].sum()
    assert abs(logprobs.double().sum().float().item() - exact.item()) < 1e-3


@pytest.mark.parametrize("bias", [False, True])
def test_the_onednn_linear_layer_equals_pytorchs_in_values_and_gradients(monkeypatch, bias):
    monkeypatch.setattr(cpu_linear, "_ON_AMD", True)
    torch.manual_seed(0)
    layer, x = nn.Linear(24, 40, bias=bias), torch.randn(2, 9, 48, requires_grad=True)

    def run():
        out = layer(x[..., ::2])
        return out, *torch.autograd.grad(out.square().sum(), (x, *layer.parameters()))

    expected = run()
    cpu_linear.use_onednn(layer)
    assert type(layer) is cpu_linear.Linear
    torch.testing.assert_close(run(), expected)
