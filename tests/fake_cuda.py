"""The CUDA branches on fake tensors: real shapes, no values and no GPU. Any read of a value by the host raises.

Autograd needs a driver for fake CUDA tensors. So these are fake CPU tensors that are made to take CUDA's branches.
"""

import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.distributed.device_mesh import DeviceMesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, LlamaConfig, MistralConfig, Qwen2Config

from cgpo_lightning import method
from cgpo_lightning.models import head, norms, substitution
from cgpo_lightning.models.attention import IMPLEMENTATION, TORCH_FLASH
from cgpo_lightning.models.backbone import Backbone
from cgpo_lightning.models.footprint import WeightCounts
from cgpo_lightning.models.guards import mark_layers
from cgpo_lightning.models.source import ModelSource, Placement
from cgpo_lightning.models.tree import pack_tree
from cgpo_lightning.pairs.store import Example
from cgpo_lightning.sampling import triton_cache
from cgpo_lightning.sampling.interface import Request
from cgpo_lightning.sampling.pages import PageTable
from cgpo_lightning.sampling.scheduler import Scheduler
from cgpo_lightning.sampling.stepper import Stepper
from cgpo_lightning.sampling.triton_cache import TritonCache
from cgpo_lightning.training import gradients, scoring
from cgpo_lightning.training import model as trainable
from cgpo_lightning.training.model import TrainableModel
from cgpo_lightning.training.options import ModelOptions
from cgpo_lightning.training.ranks import Ranks
from cgpo_lightning.training.sharding import local_shard
from cgpo_lightning.training.steps import Step

DEVICE, GIB = torch.device("cpu"), 2**30
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "Mistral-7B": (MistralConfig, 4096, 14336, 32, 32, 8, 32000),
    "Llama-8B": (LlamaConfig, 4096, 14336, 32, 32, 8, 128256),
    "DeepSeek-7B": (LlamaConfig, 4096, 11008, 30, 32, 32, 102400),
    "R1-1.5B": (Qwen2Config, 1536, 8960, 28, 12, 2, 151936),
    "R1-7B": (Qwen2Config, 3584, 18944, 28, 28, 4, 152064),
    "Qwen-32B": (Qwen2Config, 5120, 27392, 64, 40, 8, 152064),
}


def make_config(name, layers=None):
    kind, *sizes, vocabulary = SHAPES[name]
    sizes = dict(zip(_SIZES, sizes, strict=True)) | ({"num_hidden_layers": layers} if layers else {})
    return kind(**sizes, vocab_size=vocabulary, max_position_embeddings=4096 if "Deep" in name else 131072)


class Meter(TorchDispatchMode):
    """The bytes of the storages that are alive, and their peak."""

    def __init__(self, kind=FakeTensor):
        super().__init__()
        self.kind = kind
        self.sizes, self.bytes, self.peak = {}, 0, 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and isinstance(shard := local_shard(tensor), self.kind):
                self.note(shard.untyped_storage(), new=True)
        return result

    def note(self, storage, new=False):
        if new and id(storage) not in self.sizes:
            self.sizes[id(storage)] = 0
            weakref.finalize(storage, self.forget, id(storage))
        if id(storage) in self.sizes:
            self.bytes += storage.nbytes() - self.sizes[id(storage)]
            self.sizes[id(storage)], self.peak = storage.nbytes(), max(self.peak, self.bytes)

    def forget(self, key):
        self.bytes -= self.sizes.pop(key)


def _on_the_tree(model, *_):
    model.kernel = TORCH_FLASH
    model.hf.set_attn_implementation(IMPLEMENTATION)
    mark_layers(model.hf)
    return model


def _type(value):
    """The package tells plain parameters from sharded and quantized ones by their type, which a fake one lacks."""
    return (
        torch.nn.Parameter if isinstance(value, FakeTensor) and isinstance(value, torch.nn.Parameter) else type(value)
    )


class _FusedNorm(torch.autograd.Function):
    """CUDA's fused RMSNorm keeps its input and one scale a token. A CPU build of torch would take it apart."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight, x.new_empty(x.shape[:-1], dtype=torch.float32))
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx, _):
        return tuple(map(torch.empty_like, ctx.saved_tensors[:2]))


@contextmanager
def fake_cuda(ranks=1, metered=True):
    """Yields the meter, and the mesh if there are several ranks. What reads values at load is left out."""
    mode, meter, resize = FakeTensorMode(allow_non_fake_inputs=True), Meter(), torch.UntypedStorage.resize_
    pack = scoring.micro_batches

    def packed_on_the_host(*arguments):
        with unset_fake_temporarily():
            return list(pack(*arguments))

    with ExitStack() as stack:
        for replaced in (
            patch.object(Backbone, "choose_path", _on_the_tree),
            patch.object(FakeTensor, "is_cpu", False, create=True),
            patch.dict(head._CHUNK_ELEMENTS, cpu=head._CHUNK_ELEMENTS["cuda"]),
            patch.object(TrainableModel, "checksums", lambda _: {}),
            patch.object(norms, "_is_rms_norm", lambda _: True),
            patch.object(torch.nn.Module, "to", lambda module, *_, **__: module),  # peft's; it cannot swap fakes
            *(patch.object(module, "type", _type, create=True) for module in (substitution, gradients, trainable)),
            patch.object(Ranks, "gather", lambda self, value: [value] * self.size),
            patch.object(scoring, "micro_batches", packed_on_the_host),
            patch.object(torch.UntypedStorage, "resize_", lambda s, size: (resize(s, size), meter.note(s))[0]),
            patch("torch.nn.functional.rms_norm", lambda x, _, weight, __: _FusedNorm.apply(x, weight)),
        ):
            stack.enter_context(replaced)
        mesh = None
        if ranks > 1:
            dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
            stack.callback(dist.destroy_process_group)
            mesh = DeviceMesh("cpu", list(range(ranks)))
        with mode, meter if metered else nullcontext():  # torch compiles nothing under the meter
            yield meter, mesh


@contextmanager
def fake_model(shape, folder, ranks=1, layers=None, metered=True, **options):
    """Yields a model of this shape and its meter."""
    make_config(shape, layers).save_pretrained(folder)
    source, options = ModelSource(str(folder)), ModelOptions(**{"compile": False} | options)
    counts = WeightCounts.of(source)
    source.load = lambda *_, **__: AutoModelForCausalLM.from_config(source.config, dtype=torch.bfloat16)
    with fake_cuda(ranks, metered) as (meter, mesh):
        model = TrainableModel(source, options, Placement(DEVICE, torch.bfloat16), Ranks(DEVICE, 0, ranks), mesh)
        model._counts, meter.peak = counts, 0
        yield model, meter


def train_step(model, pairs, prefix, branch=55):
    """One step on pairs that share nothing, up to the optimizer. Its state is allocated by formula."""
    ids, labels, zeros = np.random.default_rng(0).integers, np.array([True, False]), np.float32([0, 0])
    examples = [
        Example(
            np.r_[n, ids(9999, size=prefix - 1)],
            [np.r_[side, ids(9999, size=branch)] for side in labels],
            labels,
            zeros,
        )
        for n in range(pairs * model.ranks.size)
    ]
    trained = sum(local_shard(weight).numel() for weight in model.parameters() if weight.requires_grad)
    state = torch.empty(int(trained * (8 if model.options.optimizer == "adamw" else 2.03)), dtype=torch.uint8)
    loss = partial(method.preference_loss, beta=0.1)
    step = partial(scoring.run_step, Step(None, examples), model, loss, 0.1)
    gradients.as_one_loss(model, lambda: step()["loss"][0], every_weight=model.ranks.size > 1).backward()
    return state


_LARGE = {"optimizer": "adamw_8bit", "activation_checkpointing": True}
_STOCHASTIC = {"optimizer": "adamw_8bit_stochastic"}
CASES = {  # the shape, the ranks, the options, and a micro-batch's pairs and their prefix
    "Mistral-7B, AdamW": ("Mistral-7B", 1, {}, 2, 222),
    "8-bit AdamW": ("Mistral-7B", 1, {"optimizer": "adamw_8bit"}, 2, 222),
    "`hardware/one-gpu`": ("Mistral-7B", 1, _STOCHASTIC, 12, 184),
    "LoRA": ("Mistral-7B", 1, {"lora_rank": 16}, 20, 188),
    "FSDP on 8": ("Mistral-7B", 8, {}, 24, 188),
    "32B, `hardware/fsdp-large`": ("Qwen-32B", 8, _LARGE, 52, 194),
    "R1-7B, one GPU, checkpointing": ("R1-7B", 1, _STOCHASTIC | {"activation_checkpointing": True}, 1, 32658),
}


def training_peaks(case, folder, layers=None):
    """The tokens in a micro-batch, and the peak bytes of a step of two such: on fake tensors, and as calculated."""
    shape, ranks, options, pairs, prefix = case
    tokens = pairs * (prefix + 110)
    with fake_model(shape, folder, ranks, layers, token_budget=tokens + 8, **options) as (model, meter):
        train_step(model, 2 * pairs, prefix)
        calculated = model._memory.peak(tokens, 2 * tokens, checkpointing=model.options.activation_checkpointing)
        return tokens, meter.peak, calculated


@contextmanager
def fake_stepper(shape, rows, length, folder, layers=None, **options):
    """Yields a stepper whose cache has its stores, the inputs of a step of these rows, and the meter."""
    with (
        fake_model(shape, folder, layers=layers, optimizer="adamw_8bit_stochastic", **options) as (model, meter),
        torch.no_grad(),
        patch.object(triton_cache, "paged_attention", lambda q, *_: q.new_empty(q.shape)),
    ):
        table, cache = PageTable(64, 32768), TritonCache(64, 32768)
        cache._zeros = lambda like, *shape: like.new_zeros(cache.pages, *shape)
        scheduler = Scheduler(table, enumerate(Request([n] * length, 99, n) for n in range(rows)), rows, 8)
        scheduler.admit()
        cache.reserve(table.touched)
        with unset_fake_temporarily():
            packed = pack_tree([[0]], multiple=8)
        cells = torch.zeros(8, dtype=torch.int64)
        model.hidden(packed, lambda layer, q, k, v: (cache.write(layer.module, cells, k, v), q)[1])
        stepper = Stepper(model, cache, graphs=False)
        yield stepper, stepper.inputs(scheduler.running), meter
