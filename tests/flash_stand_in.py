"""Flash attention's documented contract in plain PyTorch, so that the logic around the CUDA kernels runs on a CPU."""

import sys
import types

import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from cgpo_lightning.models import attention, backbone
from cgpo_lightning.models.cuda import lean
from cgpo_lightning.sampling import triton_cache

_real_call = attention.torch_flash


def varlen(q, k, v, cu_q, cu_k, max_q, max_k, *, scale, causal, window=(-1, -1), softcap=0.0):
    assert cu_q.dtype == cu_k.dtype == torch.int32 and len(cu_q) == len(cu_k) and cu_q[-1] == len(q)
    outputs, totals = [], []
    for i in range(len(cu_q) - 1):
        queries, end = q[cu_q[i] : cu_q[i + 1]], cu_k[i + 1]
        keys, values = (x[cu_k[i] : end].repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        assert len(queries) <= max_q and 0 < len(keys) == end - cu_k[i] <= max_k
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * scale
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        age = (places := torch.arange(len(keys), device=q.device))[
            len(keys) - len(queries) :, None
        ] - places  # lower right
        hidden = (causal & (age < 0)) | ((window[0] >= 0) & (age > window[0]))
        scores = scores.masked_fill(hidden, -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), values))
        totals.append(scores.float().logsumexp(-1))
    return torch.cat(outputs), torch.cat(totals, 1)


def _torch_flash(*arguments, causal, **options):
    def meta(x):
        return x.detach().to("meta") if isinstance(x, torch.Tensor) else x

    real = _real_call(*map(meta, arguments), causal=causal, **{k: meta(v) for k, v in options.items()})
    window = options.pop("window_size_left", -1), options.pop("window_size_right", -1)
    out = varlen(*arguments, causal=causal, window=window, **options)
    assert [x.shape for x in out] == [x.shape for x in real]  # and the real operator's schema accepts the call
    return out


def _flash_attn(*arguments, softmax_scale, causal, window_size, softcap):
    return varlen(*arguments, scale=softmax_scale, causal=causal, window=window_size, softcap=softcap)[0]


def paged(q, keys, values, table, positions, scale, window, softcap):
    """The plain form of the decode kernel, which Triton's interpreter runs too slowly for whole responses."""
    table = table[:, : positions.max() // keys.shape[1] + 1]
    keys, values = (x[table].flatten(1, 2).repeat_interleave(q.shape[1] // x.shape[2], 2) for x in (keys, values))
    scores = torch.einsum("bhd,bkhd->bhk", q, keys) * scale
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    age = positions[:, None, None] - torch.arange(keys.shape[1], device=q.device)
    scores = scores.masked_fill((age < 0) | (age >= (window or torch.inf)), -torch.inf)
    return torch.einsum("bhk,bkhd->bhd", scores.softmax(-1), values)


def rotate_(q, k, cos, sin):
    for heads, turned in zip((q, k), apply_rotary_pos_emb(q, k, cos, sin), strict=True):
        heads.copy_(turned)


def install(monkeypatch, kernel):
    monkeypatch.setattr(backbone, "usable_kernels", lambda *_: [kernel])
    monkeypatch.setattr(attention, "torch_flash", _torch_flash)
    if not torch.cuda.is_available():
        monkeypatch.setattr(triton_cache, "paged_attention", paged)
        monkeypatch.setattr(lean, "rotate_", rotate_)
        monkeypatch.setattr(lean, "gate_", lambda gate, up: torch.nn.functional.silu(gate) * up)
    module = types.ModuleType("flash_attn")
    module.__spec__, module.flash_attn_varlen_func = types.SimpleNamespace(origin=None), _flash_attn
    monkeypatch.setitem(sys.modules, "flash_attn", module)
