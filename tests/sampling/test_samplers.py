from dataclasses import replace
from itertools import cycle

import flash_stand_in
import numpy as np
import pytest
import tiny
import torch
from scipy.stats import chisquare

from cgpo_lightning import CGPOError
from cgpo_lightning.models.attention import FLASH_ATTN, TORCH_FLASH
from cgpo_lightning.models.backbone import LanguageModel
from cgpo_lightning.models.cpu import prepack
from cgpo_lightning.sampling import bag_cache, decode, stepper, triton_cache
from cgpo_lightning.sampling.draw import draw, runners_up, top_tokens
from cgpo_lightning.sampling.generate import GenerateLoop
from cgpo_lightning.sampling.interface import Decoding, Request
from cgpo_lightning.sampling.kv_cache import KVCache
from cgpo_lightning.sampling.responder import make_sampler
from cgpo_lightning.sampling.scheduler import Scheduler

pytestmark = pytest.mark.gpu
STOPS = frozenset(tiny.STOP_IDS[:4])
DECODING = Decoding(stop_ids=STOPS, temperature=0.7, top_tokens=8)


def make_requests(count=14):
    prompts = [[7], *(pair["prefix_ids"] for pair in tiny.make_pairs(count - 1, longest=70))]
    return [Request(ids, max_new_tokens=1 + 11 * n % 80, seed=n) for n, ids in enumerate(prompts)]


def assert_same(actual, expected):
    assert [(c.ids, c.finish, c.top_ids) for c in actual] == [(c.ids, c.finish, c.top_ids) for c in expected]


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_confidences_and_candidates_are_those_of_a_plain_forward_pass(models, kind):
    # `generate` reports scores after its own filters.
    folder = models(kind, generation={"do_sample": True, "top_k": 3, "repetition_penalty": 2.0, "temperature": 0.2})
    requests, plain = make_requests(8), tiny.plain_model(folder)
    for request, completion in zip(
        requests, make_sampler(tiny.fast_model(folder), 3).sample(requests, DECODING), strict=True
    ):
        ids = completion.ids
        logits = plain(torch.tensor([[*request.prompt_ids, *ids]])).logits[0, len(request.prompt_ids) - 1 : -1]
        probabilities = (logits / 0.7).softmax(-1)
        assert completion.confidences == pytest.approx(probabilities[range(len(ids)), ids].tolist(), rel=2e-3)
        assert completion.top_ids == probabilities[np.argmin(completion.confidences)].topk(8).indices.tolist()
        assert not STOPS & set(ids[:-1])
        assert ids[-1] in STOPS if completion.finish == "eos" else len(ids) == request.max_new_tokens


def test_a_sequence_depends_on_its_seed_and_not_on_the_batch_or_the_back_end(llama):
    model, requests = tiny.fast_model(llama), make_requests()
    expected = decode.DecodeLoop(model, slots=1).sample(requests, DECODING)
    assert_same(decode.DecodeLoop(model, slots=5, steps_per_check=3).sample(requests[::-1], DECODING)[::-1], expected)
    assert_same(GenerateLoop(LanguageModel(tiny.plain_model(llama), tiny.FP32), 4).sample(requests, DECODING), expected)


class NoGraphs:
    """Stands in for CUDA graphs, and notes the shapes that would each need one."""

    def __init__(self):
        self.shapes = set()

    def call(self, _, function, *inputs):
        self.shapes.add(tuple(map(len, inputs)))
        return function(*inputs)


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2_moe"])
@pytest.mark.parametrize("flash", [False, True])
@pytest.mark.parametrize(("page_size", "pages"), [(1, 160), (5, 32), (16, None), (256, 2)])
def test_any_page_size_with_or_without_pauses_gives_the_plain_paths_tokens(
    models, monkeypatch, kind, flash, page_size, pages
):
    requests = make_requests(8)
    requests += [Request(requests[3].prompt_ids, 30, seed) for seed in range(3)]
    decoding = replace(DECODING, stop_ids=frozenset([tiny.EOS]))
    expected = GenerateLoop(LanguageModel(tiny.plain_model(models(kind)), tiny.FP32)).sample(requests, decoding)
    if flash:
        flash_stand_in.install(monkeypatch, TORCH_FLASH)
        monkeypatch.setattr(stepper, "Graphs", NoGraphs)
    leave, paused = Scheduler.leave, []
    monkeypatch.setattr(Scheduler, "leave", lambda self, row: (paused.append(row in self._waiting), leave(self, row)))
    options = {"page_size": page_size, "pages": pages, "graphs": flash, "steps_per_check": 3 if flash else 1}
    sampler = decode.DecodeLoop(tiny.fast_model(models(kind)), 5, **options)
    assert_same(sampler.sample(requests, decoding), expected)
    assert any(paused) == (page_size < 16)
    assert sampler.table.available == sampler.table.capacity
    assert not flash or all(size % 8 == 0 for shape in sampler.stepper.graphs.shapes for size in shape)


def test_a_failed_capture_changes_no_token(llama, monkeypatch, capsys):
    def fail(*_, **__):
        raise RuntimeError("no luck")

    expected = decode.DecodeLoop(tiny.fast_model(llama)).sample(requests := make_requests(4), DECODING)
    flash_stand_in.install(monkeypatch, TORCH_FLASH)
    monkeypatch.setattr(stepper, "Graphs", NoGraphs)
    monkeypatch.setattr(NoGraphs, "call", fail)
    sampler = decode.DecodeLoop(tiny.fast_model(llama), graphs=True, steps_per_check=3, page_size=8)
    assert_same(sampler.sample(requests, DECODING), expected)
    assert "".join(capsys.readouterr()).count("Capturing the decode step failed (no luck") == 1
    assert not sampler.stepper.graphs


def test_without_a_compiler_a_flash_model_decodes_the_same_tokens_without_triton(llama, monkeypatch):
    expected = make_sampler(tiny.fast_model(llama)).sample(requests := make_requests(4), DECODING)
    flash_stand_in.install(monkeypatch, TORCH_FLASH)
    monkeypatch.setattr(triton_cache, "missing_compiler", lambda _: "a compiler")
    sampler = make_sampler(tiny.fast_model(llama))
    assert_same(sampler.sample(requests, DECODING), expected)
    assert isinstance(sampler.cache, bag_cache.BagCache) and not sampler.stepper.graphs


def test_a_soft_capped_model_decodes_from_pages_with_flash_attn(models, monkeypatch):
    folder, requests = models("gemma2"), make_requests(4)
    expected = GenerateLoop(LanguageModel(tiny.plain_model(folder), tiny.FP32)).sample(requests, DECODING)
    flash_stand_in.install(monkeypatch, FLASH_ATTN)
    sampler = make_sampler(tiny.fast_model(folder), graphs=False)
    assert_same(sampler.sample(requests, DECODING), expected)
    assert isinstance(sampler.cache, triton_cache.TritonCache)


def test_continuations_start_from_the_pages_of_their_sample_and_a_limit_reserves_nothing(llama):
    model, sizes = tiny.fast_model(llama), []
    sampler, prompt = decode.DecodeLoop(model, page_size=8), list(range(50, 150))
    [sample] = sampler.sample([Request(prompt, 20, seed=0)], replace(DECODING, stop_ids=frozenset()))
    model.hf.get_input_embeddings().register_forward_hook(lambda _, ids, __: sizes.append(ids[0].numel()))
    requests = [Request([*prompt, *sample.ids[:10], token], 400, seed=token) for token in range(60, 92)]
    decoding = Decoding(stop_ids=frozenset(range(tiny.VOCABULARY)), temperature=1)
    completions = sampler.sample(requests, decoding)
    assert sizes == [32] and sampler.table.touched == 15 + 32
    alone = [decode.DecodeLoop(model).sample([request], decoding)[0].confidences[0] for request in requests[:3]]
    assert [completion.confidences[0] for completion in completions[:3]] == pytest.approx(alone, rel=1e-3)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_pages_that_many_rows_share_give_what_each_row_gets_alone(models, monkeypatch, kind):
    model, rng, seen = tiny.fast_model(models(kind)), np.random.default_rng(0), []
    template, forks = rng.integers(50, 300, 9).tolist(), ((20, 9), (20, 13), (33, 10), (5, 2))
    prefixes = [ids for n, count in forks for ids in [template + rng.integers(50, 300, n).tolist()] * count]
    requests = [Request([*ids, 60 + n % 3], 3 + n % 7, seed=n) for n, ids in enumerate(prefixes)]
    expected, find = decode.DecodeLoop(model, 7).sample(requests, DECODING), bag_cache.find_shared_pages
    monkeypatch.setattr(bag_cache, "find_shared_pages", lambda table: seen.append(find(table)) or seen[-1])
    actual = decode.DecodeLoop(model, page_size=4).sample(requests, DECODING)
    tiny.assert_same_rows(list(map(vars, actual)), list(map(vars, expected)))
    assert [shared.rows.shape for shared in seen[0]] == [(2, 13), (1, 10)]


def test_requests_are_read_only_as_there_is_room_and_an_interrupted_call_leaves_no_wrong_page(llama):
    sampler, requests = decode.DecodeLoop(tiny.fast_model(llama), 3, page_size=4), make_requests()
    expected, endless = decode.DecodeLoop(sampler.model).sample(requests, DECODING), enumerate(cycle(requests))
    assert next(sampler.stream(endless, DECODING))[0] == 0 and next(endless)[0] == 3

    def failing():
        yield 0, requests[5]
        raise KeyboardInterrupt  # its pages are recorded by now, but hold nothing yet

    with pytest.raises(KeyboardInterrupt):
        next(sampler.stream(failing(), DECODING))
    assert_same(sampler.sample(requests, DECODING), expected)


def test_a_sequence_that_cannot_fit_is_refused_with_the_remedy(llama):
    sampler = decode.DecodeLoop(tiny.fast_model(llama), page_size=4, pages=3)
    with pytest.raises(CGPOError, match=r"one sequence of 13 tokens.*Lower max_new_tokens"):
        sampler.sample([Request([5, 6], 30, seed=0)], Decoding(stop_ids=frozenset(), temperature=1))


def test_a_store_that_grows_keeps_its_content(llama, monkeypatch):
    model, requests = tiny.fast_model(llama), make_requests()
    expected = make_sampler(model).sample(requests, DECODING)
    monkeypatch.setattr(KVCache, "_zeros", lambda self, like, *shape: like.new_zeros(self.pages, *shape))  # as on a GPU
    sampler = decode.DecodeLoop(model, 4, page_size=1)
    sampler.sample(requests[:1], DECODING)
    assert_same(sampler.sample(requests, DECODING), expected)
    assert 64 < sampler.cache.pages <= 2 * sampler.table.touched


def test_greedy_output_equals_generate(llama):
    requests, plain = make_requests(), tiny.plain_model(llama)
    completions = make_sampler(tiny.fast_model(llama), 4).sample(requests, Decoding(stop_ids=STOPS, temperature=0))
    for request, completion in zip(requests, completions, strict=True):
        options = {"max_new_tokens": request.max_new_tokens, "eos_token_id": list(STOPS), "pad_token_id": 0}
        ids = torch.tensor([request.prompt_ids])
        assert completion.ids == plain.generate(ids, attention_mask=ids >= 0, **options)[0, ids.shape[1] :].tolist()


@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_bf16_with_prepacked_weights_stays_near_fp32_and_leaves_the_model_as_it_was(models, kind):
    folder, requests = models(kind, initializer_range=0.1), make_requests(6)
    model, plain = tiny.fast_model(folder, tiny.BF16), tiny.plain_model(folder)
    for request, completion in zip(
        requests, make_sampler(model).sample(requests, Decoding(stop_ids=STOPS, temperature=1)), strict=True
    ):
        expected = tiny.plain_logprob(plain, request.prompt_ids, completion.ids).item()
        assert np.log(completion.confidences).sum() == pytest.approx(expected, abs=0.02 * len(completion.ids))
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3", "gemma2"])
def test_lean_blocks_change_no_token_in_fp32(models, monkeypatch, kind):
    monkeypatch.setattr(tiny, "DEVICE", tiny.CPU)  # only a CPU packs weights
    model, requests = tiny.fast_model(models(kind)), make_requests(6)
    expected = make_sampler(model).sample(requests, DECODING)
    monkeypatch.setattr(prepack, "PACKED_DTYPES", {torch.float32})
    sampler = make_sampler(model)
    assert_same(sampler.sample(requests, DECODING), expected)
    assert (len(sampler.forwards) == len(model.blocks) + 1) == (kind != "gemma2")
    calls = []
    model.blocks[0].mlp.register_forward_hook(lambda *_: calls.append(1))
    assert_same(make_sampler(model).sample(requests, DECODING), expected)
    assert calls


@pytest.mark.parametrize("flash", [False, True])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_start_that_leaves_a_stored_response_for_a_few_tokens_runs_only_those(models, monkeypatch, kind, flash):
    prompt, sizes = list(range(50, 95)), []
    requests = [Request([*prompt[:kept], *range(200, 200 + new)], 5, seed=new) for kept, new in ((45, 3), (37, 12))]
    expected = make_sampler(tiny.fast_model(models(kind))).sample(requests, DECODING)
    if flash:
        flash_stand_in.install(monkeypatch, TORCH_FLASH)
    sampler = decode.DecodeLoop(model := tiny.fast_model(models(kind)), page_size=8)
    sampler.sample([Request([*prompt, 7, 7], 1, seed=0)], DECODING)
    model.hf.get_input_embeddings().register_forward_hook(lambda _, ids, __: sizes.append(ids[0].numel()))
    assert_same(sampler.sample(requests, DECODING), expected)
    assert sizes[:2] == [2 + 11, 2]


@pytest.mark.parametrize("placement", [tiny.FP32, tiny.BF16])
def test_a_remainder_whose_pages_all_count_as_shared_is_run_rightly(llama, placement):
    sampler, prompt = decode.DecodeLoop(tiny.fast_model(llama, placement), page_size=8), list(range(50, 98))
    [expected] = decode.DecodeLoop(sampler.model).sample(
        requests := [Request([*prompt[:33], *range(200, 216)], 1, 0)], DECODING
    )
    sampler.sample([Request(prompt, 1, seed=0)], DECODING)
    assert sampler.sample(requests, DECODING)[0].top_probabilities == pytest.approx(
        expected.top_probabilities, abs=0.03
    )


@pytest.mark.parametrize("size", [4096, 320, 45])
def test_the_runners_up_are_those_of_a_sort_and_a_greedy_tie_goes_to_the_lowest_id(size):
    logits = torch.randn(20, size, generator=torch.Generator().manual_seed(size))
    assert torch.equal(runners_up(logits, 4)[:, 0].long(), logits.argsort(descending=True)[:, :4])
    coarse, zeros = logits.round(), torch.zeros(20, dtype=torch.int64)
    tokens, _ = draw(coarse.clone(), zeros, zeros, Decoding(stop_ids=STOPS, temperature=0))
    assert torch.equal(tokens, coarse.argmax(1))


def test_a_finished_row_holds_no_one_up(llama):
    model, rows = tiny.fast_model(llama), []
    model.hf.lm_head.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    requests = [Request([3, 4, 5], length, seed=0) for length in (30, *[2] * 10)]
    make_sampler(model, 2).sample(requests, Decoding(stop_ids=frozenset(), temperature=1))
    assert rows == [2] * 20 + [1] * 10


@pytest.mark.parametrize("vary", ["seeds", "steps"])
@pytest.mark.parametrize("top_p", [1.0, 0.8])
def test_token_frequencies_fit_the_softmax(vary, top_p):
    logits, count = torch.randn(45, generator=torch.Generator().manual_seed(0)), 60_000
    counters = (torch.arange(count), torch.zeros(count, dtype=torch.int64))[:: 1 if vary == "seeds" else -1]
    tokens, confidences = draw(
        logits.repeat(count, 1), *counters, Decoding(stop_ids=STOPS, temperature=0.7, top_p=top_p)
    )
    probabilities = (logits / 0.7).double().softmax(-1)
    kept = torch.tensor([probabilities[probabilities > p].sum() < top_p for p in probabilities])
    seen = tokens.bincount(minlength=45)
    assert seen[~kept].sum() == 0
    assert chisquare(seen[kept], count * probabilities[kept] / probabilities[kept].sum()).pvalue > 1e-3
    torch.testing.assert_close(confidences, probabilities[tokens].float())


def test_equal_probabilities_go_to_the_lower_id():
    probabilities = torch.full((1, 500), 1e-3)
    probabilities[0, [400, 30]] = 0.25
    assert top_tokens(probabilities, 4)[0][0] == [30, 400, 0, 1]
