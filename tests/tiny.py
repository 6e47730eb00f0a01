"""Tiny random models, and the plain implementations that the fast ones are compared with."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F
import warm
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Callback
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from cgpo_lightning import CGPODataModule, CGPOModule
from cgpo_lightning.grading import Grader, Verdicts
from cgpo_lightning.models.backbone import LanguageModel
from cgpo_lightning.models.source import ModelSource, Placement

os.fsync = lambda _: None  # no test outlasts a power cut, and waiting for the disk takes a third of their time
CPU = DEVICE = torch.device("cpu")
"""DEVICE is the GPU in tests that are marked `gpu`, if there is one."""
FP32, BF16 = Placement(CPU, torch.float32), Placement(CPU, torch.bfloat16)
VOCABULARY, BOS, EOS, END_OF_TURN = 320, 0, 1, 2
STOP_IDS = [EOS, END_OF_TURN, *range(40, 50)]  # enough of them for a random model to stop now and then
CHAT = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
_TEXT = "Ada has 12 apples and buys more. How many does she have now? the answer is, then the sum; user assistant"
_SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
KINDS = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 6},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "gemma2": {
        "head_dim": 8,
        "query_pre_attn_scalar": 4,
        "sliding_window": 6,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "gpt2": {},
    "qwen2_moe": {"use_sliding_window": True, "sliding_window": 6, "shared_expert_intermediate_size": 16, **_EXPERTS},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}
STEP_DPO = [
    {
        "prompt": f"Ada has {n} apples. How many?",
        "initial_reason_steps": "Let's think step by step. \nStep 1: " + "the sum " * n + "\nStep 2:",
        "chosen": f" she has {n} apples now",
        "rejected": f" {n + 1} is the answer, then",
        "full_chosen": f" she has {n} apples now. The answer is {n}",
        "full_rejected": f" {n + 1} is the answer, then. The answer is {n + 1}",
        "answer": str(n),
    }
    for n in range(6)
]


def make_tokenizer(bos=True, chat=True, text=_TEXT, special=()):
    """Byte-level BPE. With `bos` it behaves like Llama's, and without it like Qwen's."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet, tokens = pre_tokenizers.ByteLevel.alphabet(), ["<s>", "</s>", "<|end|>", *special]
    bpe.train_from_iterator(
        [text],
        trainers.BpeTrainer(
            vocab_size=VOCABULARY, special_tokens=tokens, initial_alphabet=alphabet, show_progress=False
        ),
    )
    if bos:
        bpe.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A $B", special_tokens=[("<s>", BOS)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=bpe, bos_token="<s>" if bos else None, eos_token="</s>", pad_token="</s>"
    )
    tokenizer.chat_template = CHAT if chat else None
    return tokenizer


def make_config(kind, **options):
    shape = {"n_embd": 32, "n_layer": 2, "n_head": 4} if kind == "gpt2" else _SHAPE | {"num_key_value_heads": 2}
    common = {"vocab_size": VOCABULARY, "initializer_range": 0.3, "max_position_embeddings": 512}
    ids = {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
    return AutoConfig.for_model(kind, **shape | common | ids | KINDS.get(kind, {}) | options)


def save_model(folder, kind="llama", dtype=torch.float32, bos=True, chat=True, generation=None, seed=0, **options):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(make_config(kind, **options), dtype=dtype)
    model.generation_config.update(eos_token_id=[i for i in STOP_IDS if i != END_OF_TURN], **generation or {})
    model.save_pretrained(folder)
    make_tokenizer(bos, chat).save_pretrained(folder)
    return str(folder)


def plain_model(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")


def fast_model(folder, placement=FP32):
    placement = Placement(DEVICE, placement.dtype)
    return LanguageModel(ModelSource(folder).load(placement), placement).choose_path()


def make_pairs(count, seed=0, longest=20):
    """Ragged, with a template that all share and a prompt that every two share."""
    rng = np.random.default_rng(seed)

    def ids(least, most):
        return rng.integers(3, VOCABULARY, rng.integers(least, most + 1)).tolist()

    template, pairs = ids(3, 3), []
    for index in range(count):
        prompt = template + ids(2, 6) if index % 2 == 0 else prompt  # noqa: F821
        pairs.append({"prefix_ids": prompt + ids(0, longest), "chosen_ids": ids(1, 9), "rejected_ids": ids(1, 9)})
    return pairs


def make_problems(count):
    return [
        {"question": f"Ada has {n} apples{' and more' * (n % 4)}. How many?", "answer": str(n)} for n in range(count)
    ]


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(Path(path).absolute())


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().rstrip("\n").split("\n")]


def plain_logprob(model, prefix, branch):
    logits = model(input_ids=torch.tensor([[*prefix, *branch]]), use_cache=False).logits[0, len(prefix) - 1 : -1]
    return logits.float().log_softmax(-1)[range(len(branch)), list(branch)].sum()


def plain_logprobs(model, pairs):
    rows = [plain_logprob(model, p["prefix_ids"], p[side]) for p in pairs for side in ("chosen_ids", "rejected_ids")]
    return torch.stack(rows).view(-1, 2)


def plain_dpo(folder, pairs, steps=3, rate=1e-3, beta=0.1, clip=None):
    """Two sequences a pair, all pairs in each step. Returns each step's loss and gradients, and the final weights."""
    model = plain_model(folder)
    with torch.no_grad():
        reference = plain_logprobs(model, pairs)
    optimizer, losses, gradients = torch.optim.AdamW(model.parameters(), rate, weight_decay=0), [], []
    for _ in range(steps):
        ratios = plain_logprobs(model, pairs) - reference
        loss = -F.logsigmoid(beta * (ratios[:, 0] - ratios[:, 1])).mean()
        optimizer.zero_grad()
        loss.backward()
        losses.append(loss.item())
        gradients.append({name: weight.grad.clone() for name, weight in model.named_parameters()})
        if clip:
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), clip) > clip
        optimizer.step()
    return losses, gradients, named_weights(model)


def named_weights(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}


def saved_weights(folder):
    return load_file(Path(folder) / "model.safetensors")


def relative_error(actual, expected, start=None):
    """Of all tensors as one vector. With `start`, relative to the update from there."""
    assert actual.keys() == expected.keys()
    error = sum((actual[name].cpu().double() - expected[name]).square().sum() for name in expected)
    size = sum((expected[name].double() - (start[name] if start else 0)).square().sum() for name in expected)
    return (error / size).sqrt().item()


def assert_is_rounded(exported, weights):
    """Exactly the weights in fp32. In bf16, each is within the two roundings of its start and of its update."""
    assert exported.keys() == weights.keys()
    for name, weight in weights.items():
        exact = exported[name].dtype == torch.float32
        torch.testing.assert_close(
            exported[name].float(), weight, rtol=0 if exact else 2**-6, atol=0 if exact else 3e-5
        )


def full_tensors(tensors):
    return {
        name: (t.full_tensor() if hasattr(t, "full_tensor") else t).detach().cpu().clone()
        for name, t in tensors.items()
    }


def weights(module):
    """The trainable weights, by the Hugging Face model's names."""
    return full_tensors({name: weight for name, weight in module.model.hf.named_parameters() if weight.requires_grad})


class Gradients(Callback):
    """Each step's gradients, before clipping."""

    def __init__(self):
        self.steps = []

    def on_before_optimizer_step(self, trainer, module: LightningModule, optimizer):
        self.steps.append(
            full_tensors({n: w.grad for n, w in module.model.hf.named_parameters() if w.grad is not None})
        )


def make_trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"accelerator": DEVICE.type, "devices": 1, "default_root_dir": "runs", "enable_checkpointing": False}
    return Trainer(**quiet | defaults | options)


def fit(folder, pairs=None, model=None, data=None, ckpt_path=None, kind=CGPOModule, **trainer):
    """At a constant 1e-3 unless `model` says otherwise. `pairs` is a list or a path."""
    if isinstance(pairs, list):
        pairs = write_jsonl(f"pairs-{os.getpid()}.jsonl", pairs)
    module = kind(folder, **{"learning_rate": 1e-3, "schedule": "constant", "warmup_ratio": 0} | (model or {}))
    datamodule = CGPODataModule(folder, pairs=pairs, **data or {})
    make_trainer(**trainer).fit(module, datamodule=datamodule, ckpt_path=ckpt_path)
    return module


def metric(run, name):
    """A column of metrics.csv. `run` is a module or a folder."""
    folder = Path(run) if isinstance(run, str | Path) else run.trainer.datamodule.run.folder
    with (folder / "metrics.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file) if row[name]]


def start(*arguments, env=None, cold=False, **options):
    """A Python process that can import the test helpers. A `cold` one makes its imports itself, as a user's does."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": path} | (env or {})
    if not cold:
        return warm.Process(list(map(str, arguments)), env)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=env, **pipes | options)


def finish(process, code=0):
    try:
        output = process.communicate(timeout=int(os.environ.get("CGPO_TEST_TIMEOUT", 600)))[0]
    except BaseException:
        for member in (*psutil.Process(process.pid).children(recursive=True), process):
            member.kill()
        raise
    assert code is None or process.returncode == code, output
    return output


def save_step_tag_model(folder, ids, good_and_bad):
    """With a SentencePiece-like tokenizer, unlike the policy's, that has the three tokens at the given ids."""
    tag, good, bad = ids
    placed = {tag: "▁ки", good: f"▁{good_and_bad[0]}", bad: f"▁{good_and_bad[1]}"}
    merges = [("▁", "к"), ("▁к", "и"), ("▁", "и"), ("▁", "+"), ("▁", "-")]
    pieces = ["<s>", "</s>", "<unk>", "▁", "к", "и", "\ufffd", "\n", *map(chr, range(33, 127)), *map("".join, merges)]
    placed |= dict(enumerate(piece for piece in pieces if piece not in placed.values()))
    vocabulary = {placed.get(i, f"<{i}>"): i for i in range(tag + 1)}
    bpe = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>"))
    bpe.normalizer, bpe.decoder = normalizers.Replace(" ", "▁"), decoders.Metaspace()
    save_model(folder, vocab_size=tag + 1, hidden_size=16, chat=False)
    PreTrainedTokenizerFast(tokenizer_object=bpe, bos_token="<s>", eos_token="</s>").save_pretrained(folder)
    return str(Path(folder).absolute())


def save_qwen_prm(folder, with_head=True):
    """Qwen2.5-Math-PRM's layout, written by hand. Returns the folder and the head."""
    save_model(folder, "qwen2", architectures=["Qwen2ForProcessRewardModel"], auto_map={"AutoModel": "remote.Code"})
    special = ["<|im_start|>", "<|im_end|>", "<extra_0>"]
    make_tokenizer(bos=False, text="Please reason step by step", special=special).save_pretrained(folder)
    head = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    weights = {name: weight.clone() for name, weight in saved_weights(folder).items()}
    save_file(weights | (head.state_dict(prefix="score.") if with_head else {}), Path(folder) / "model.safetensors")
    return str(Path(folder).absolute()), head


def replace_grader(monkeypatch, verdicts):
    """`verdicts` takes the texts of one call, and stands in for all grading."""
    monkeypatch.setattr(Grader, "submit", lambda self, texts, _: Verdicts(verdicts(texts), [], self))


def assert_same_rows(actual, expected):
    """Probabilities may differ in their last digits, which depend on what else was in the batch."""
    assert len(actual) == len(expected)
    for row, other in zip(actual, expected, strict=True):
        assert row.keys() == other.keys()
        for name, value in other.items():
            inexact = name.endswith(("confidences", "probabilities", "rewards", "threshold"))
            assert row[name] == (pytest.approx(value, rel=1e-3) if inexact else value), name
