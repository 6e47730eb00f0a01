import gc
import weakref

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from cgpo_lightning.training import masters
from cgpo_lightning.training.masters import Master


def master_of(value):
    return Master(nn.Parameter(value.bfloat16()), value)


@given(st.lists(st.floats(width=32, allow_nan=False), min_size=1, max_size=20))
def test_a_master_keeps_its_value_and_its_weight_is_that_value_rounded(numbers):
    value = torch.tensor([*numbers, 1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8])  # and ties, which round down, up, down
    master = master_of(value)
    kept, bits = master.value().clone(), value.view(torch.int32)
    assert torch.equal(bits - kept.view(torch.int32), ((bits & 0x1FFFF) == 0x8000).int())
    assert torch.equal(master.weight, value.bfloat16()) and torch.equal(master.weight, kept.bfloat16())
    master.assign(kept)  # as resuming does
    assert torch.equal(master.value(), kept)


def test_updates_in_pieces_equal_one_fp32_optimizers(monkeypatch):
    monkeypatch.setattr(masters, "_PIECE", 100)
    torch.manual_seed(0)
    plain = [nn.Parameter(torch.randn(shape)) for shape in ([30], [1100, 1000], [], [8, 9], [50])]
    ours = [master_of(weight.detach()) for weight in plain]
    optimizers = [torch.optim.AdamW(group, 1e-4, fused=True) for group in (plain, [m.stand_in for m in ours])]
    for step in range(3):
        for weight, master in list(zip(plain, ours, strict=True))[step % 2 :]:  # one goes without a gradient once
            for _ in range(2):
                gradient = torch.randn(weight.shape).bfloat16()
                weight.backward(gradient.float())
                master.weight.backward(gradient)
        assert torch.equal(ours[1].gradient, plain[1].grad)
        optimizers[0].step()
        optimizers[0].zero_grad()
        masters.update(ours, optimizers[1])
    for weight, master in zip(plain, ours, strict=True):
        torch.testing.assert_close(master.value(), weight.detach(), atol=1e-9, rtol=3e-7)


@pytest.mark.parametrize("tied", [True, False])
def test_the_embedding_and_the_head_reach_their_masters(models, tied):
    folder, seen = models("llama", initializer_range=0.05, tie_word_embeddings=tied), tiny.Gradients()
    pairs = tiny.make_pairs(7)
    tiny.fit(folder, pairs, {"token_budget": 60}, max_steps=1, precision="bf16-mixed", callbacks=[seen])
    expected = tiny.plain_dpo(folder, pairs, steps=1)[1][0]
    assert seen.steps[0].keys() == expected.keys()
    for name in expected.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        assert (seen.steps[0][name] - expected[name]).norm() < 0.03 * expected[name].norm()


def test_releasing_a_module_frees_its_weights_and_masters(llama):
    module = tiny.fit(llama, tiny.make_pairs(2), max_steps=1, precision="bf16-mixed")
    held = [weakref.ref(part) for master in module.weights.masters.values() for part in (master.weight, master.sum)]
    module.release()
    gc.collect()
    assert held and not any(part() is not None for part in held)


def test_a_step_that_was_cut_short_leaves_nothing_to_the_next_fit(llama):
    def fail(trainer, module, *_):
        failed.append(module)
        raise MemoryError

    failed, pairs, options = [], tiny.make_pairs(3), {"max_steps": 1, "precision": "bf16-mixed"}
    with pytest.raises(MemoryError):
        tiny.fit(llama, pairs, callbacks=[LambdaCallback(on_before_optimizer_step=fail)], **options)
    again, fresh = tiny.Gradients(), tiny.Gradients()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(callbacks=[again], **options, **quiet).fit(failed[0], datamodule=failed[0].data)
    tiny.fit(llama, pairs, callbacks=[fresh], **options)
    assert tiny.relative_error(again.steps[0], fresh.steps[0]) == 0
