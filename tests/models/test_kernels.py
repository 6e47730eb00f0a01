"""The Triton kernels against plain PyTorch. Without a GPU they run in Triton's interpreter, which has no bf16."""

import subprocess
import sys
from pathlib import Path

import flash_stand_in
import pytest
import tiny
import torch

from cgpo_lightning.models.cuda import lean, paged_attention
from cgpo_lightning.models.substitution import filled
from cgpo_lightning.training.model import add_lora

pytestmark = pytest.mark.gpu


@pytest.fixture(params=[torch.float32, torch.bfloat16])
def random(request):
    if request.param == torch.bfloat16 and tiny.DEVICE.type == "cpu":
        pytest.skip("needs a GPU")
    torch.manual_seed(0)
    return lambda *shape: torch.randn(*shape, device=tiny.DEVICE, dtype=request.param)


def assert_near(actual, expected):
    limit = 1e-4 if actual.dtype == torch.float32 else 3e-2
    torch.testing.assert_close(actual.float(), expected, atol=limit, rtol=limit)


@pytest.mark.parametrize("programs", [1, 24])
@pytest.mark.parametrize(
    ("heads", "group", "size", "page", "window", "softcap"),
    [(2, 4, 128, 64, 0, 0.0), (2, 7, 96, 5, 70, 0.0), (1, 20, 8, 1, 0, 2.0), (2, 1, 256, 16, 6, 0.0)],
)
def test_paged_attention_is_plain_attention(random, monkeypatch, programs, heads, group, size, page, window, softcap):
    monkeypatch.setattr(paged_attention, "_PROGRAMS", programs)
    positions, width = torch.tensor([0, 63, 64, 199], device=tiny.DEVICE), 200 // page + 1
    table = torch.randperm(4 * width, device=tiny.DEVICE).view(4, width)
    tensors = random(heads * group, 4, size).transpose(0, 1), *random(2, 4 * width, page, heads, size)
    others = table, positions, 2 * size**-0.5, window, softcap
    expected = flash_stand_in.paged(*(tensor.float() for tensor in tensors), *others)
    assert_near(paged_attention.paged_attention(*tensors, *others), expected)


@pytest.mark.parametrize(("kind", "lora"), [("llama", True), ("mistral", False), ("qwen2", False), ("qwen3", False)])
@torch.no_grad()
def test_lean_blocks_give_the_models_own_states(models, kind, lora):
    model = tiny.fast_model(models(kind, head_dim=12))
    if lora:
        add_lora(model.hf, 4, None)
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.normal_(std=0.1)
    inputs = model.pack([range(5, 20), range(5, 9), [7]], [15, 4, 1])
    expected, forwards = model.states(inputs), lean.lean_blocks(model)
    with filled(forwards):
        assert_near(model.states(inputs), expected)
    assert len(forwards) == len(model.blocks)
    model.blocks[0].mlp.register_forward_hook(lambda *_: None)
    assert len(lean.lean_blocks(model)) == len(model.blocks) - 1


def test_the_kernels_compile_and_fit_a_small_cards_shared_memory(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    sizes = subprocess.check_output([sys.executable, Path(__file__).with_name("compile_kernels.py")]).split()
    assert len(sizes) == 4 and max(map(int, sizes)) <= 99 * 1024
