"""Real widths and a few layers. tools/simulate.py runs the same cases at full depth."""

import fake_cuda
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from cgpo_lightning.sampling.interface import Decoding
from cgpo_lightning.training import model as trainable

CASES = fake_cuda.CASES | {"32B, LoRA": ("Qwen-32B", 1, {"lora_rank": 16}, 8, 190)}


@pytest.fixture
def compiled(monkeypatch):
    """Counts what is compiled. A graph break raises, and so does a second compilation of the same code."""
    counter, real = CompileCounterWithBackend("eager"), torch.compile
    torch._dynamo.reset()
    monkeypatch.setattr(
        torch, "compile", lambda f, dynamic, **_: real(f, dynamic=dynamic, backend=counter, fullgraph=True)
    )
    yield counter
    torch._dynamo.reset()


@pytest.mark.parametrize("name", CASES)
def test_a_step_waits_for_no_value_and_takes_the_memory_that_is_calculated(name, tmp_path):
    _, simulated, calculated = fake_cuda.training_peaks(CASES[name], tmp_path, layers=4)
    assert calculated == pytest.approx(simulated, rel=0.1)


def test_a_host_sync_would_be_noticed(tmp_path):
    with fake_cuda.fake_cuda(), pytest.raises(Exception, match="_local_scalar_dense"):
        (torch.zeros(3) + 1).sum().item()


def test_a_long_pair_gets_activation_checkpointing_and_a_short_one_does_not(tmp_path, monkeypatch):
    calls, real = [], trainable.checkpoint
    monkeypatch.setattr(trainable, "checkpoint", lambda *a, **k: calls.append(1) or real(*a, **k))
    with fake_cuda.fake_model("R1-7B", tmp_path, layers=6, optimizer="adamw_8bit_stochastic") as (model, meter):
        model._room = model._memory.room(24 * fake_cuda.GIB)
        fake_cuda.train_step(model, 1, 2000)
        assert not calls
        fake_cuda.train_step(model, 1, 16000)
        assert len(calls) == 6 and meter.peak < 24 * fake_cuda.GIB
        assert not any("forward" in vars(block) for block in model.blocks)


@pytest.mark.parametrize("shape", ["Mistral-7B", "Qwen-32B"])
def test_all_blocks_compile_as_one_graph_for_all_lengths(shape, tmp_path, compiled):
    with fake_cuda.fake_model(shape, tmp_path, layers=2, compile=True, metered=False) as (model, _):
        fake_cuda.train_step(model, 2, 100)
        fake_cuda.train_step(model, 3, 5000)
    assert compiled.frame_count == 1


@pytest.mark.parametrize("shape", ["Mistral-7B", "Qwen-32B"])
def test_a_decode_step_waits_for_no_value(shape, tmp_path):
    with fake_cuda.fake_stepper(shape, 40, 600, tmp_path, layers=2, metered=False) as (stepper, inputs, _):
        decoding = Decoding(stop_ids=frozenset(), temperature=0.6, top_p=0.95, alternatives=4)
        _, confidences, *_ = stepper.step(decoding, *inputs)
        assert confidences.shape == (40,)
