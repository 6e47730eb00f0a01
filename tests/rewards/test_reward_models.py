import pytest
import tiny
import torch
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    BertConfig,
    BertTokenizer,
)

from cgpo_lightning import CGPOError, rewards
from cgpo_lightning.models.source import ModelSource
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.sampling.responder import Responder

QUESTION = "Is ки a tag, or <extra_0>? a ки"
RESPONSE = " the sum\n\nis"
TEXTS = [RESPONSE + ending for ending in (" ", "\ufffd", "", " apples", "7")]


@pytest.fixture(scope="module")
def fork(llama):
    responder = Responder(ModelSource(llama), "alpaca", tiny.FP32)

    def encode(text):
        return responder.tokenizer.encode(text, add_special_tokens=False)

    candidates = [*encode(" "), encode("é")[0], tiny.EOS, *encode(" apples"), *encode("7")]
    problem = Problem(QUESTION)
    [prompt] = responder.prompt_ids([problem])
    ids = {"prompt_ids": prompt.tolist(), "response_ids": encode(RESPONSE), "candidate_ids": candidates}
    return rewards.Fork(
        problem=problem, **ids, candidate_probabilities=[], responder=responder, temperature=1, tokens_left=1, seed=0
    )


def test_a_candidate_can_be_a_space_half_a_character_or_eos(fork):
    assert fork.texts == TEXTS


@pytest.mark.parametrize(
    ("preset", "ids", "good_and_bad", "start"),
    [
        (rewards.ASPRML, (116624, 7820, 7740), "ки", QUESTION),
        (rewards.ASPRMD, (14724, 898, 701), "ки", None),
        (rewards.MathShepherd, (12902, 648, 387), "+-", QUESTION),
    ],
)
def test_a_step_tag_preset_equals_the_documented_procedure(fork, preset, ids, good_and_bad, start):
    folder = tiny.save_step_tag_model("prm", ids, good_and_bad)
    model, tokenizer = tiny.plain_model(folder), ModelSource(folder).tokenizer
    start, expected = start or fork.responder.prompter.text(fork.problem), []
    for text in TEXTS:
        tokens = tokenizer.encode(f"{start}{text} ки", add_special_tokens=False)
        assert tokens[-1] == ids[0] and tokens.count(ids[0]) > 1
        expected.append(
            model(torch.tensor([[tokenizer.bos_token_id, *tokens]])).logits[0, -1, list(ids[1:])].softmax(0)[0].item()
        )
    by_text = rewards.StepTagReward(model=folder, tag=" ки", good=f" {good_and_bad[0]}", bad=f" {good_and_bad[1]}")
    assert by_text.token_ids == list(ids)
    for scores in preset(model=folder).score([fork, fork]):
        assert torch.tensor(scores).sigmoid().tolist() == pytest.approx(expected, abs=1e-4)


def test_qwens_prm_equals_the_documented_procedure(fork):
    folder, head = tiny.save_qwen_prm("prm")
    backbone, tokenizer, expected = AutoModel.from_pretrained(folder), ModelSource(folder).tokenizer, []
    for text in TEXTS:
        steps = "".join(f"{step}<extra_0>" for step in text.split("\n\n"))
        system = "Please reason step by step, and put your final answer within \\boxed{}."
        ids = tokenizer.encode(f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>")
        ids += tokenizer.encode(f"user\n{QUESTION}", split_special_tokens=True)  # a tag in the question stays text
        ids += tokenizer.encode(f"<|im_end|>\n<|im_start|>assistant\n{steps}<|im_end|>")
        at_tags = backbone(torch.tensor([ids]))[0][0, torch.tensor(ids) == tokenizer.convert_tokens_to_ids("<extra_0>")]
        expected.append(head(at_tags[-1]).softmax(0)[1].item())
    reward = rewards.QwenMathPRM(model=folder)
    reward.check([])
    assert torch.tensor(reward.score([fork])[0]).sigmoid().tolist() == pytest.approx(expected, abs=1e-4)
    assert reward._network.on_tree


@pytest.mark.parametrize("kind", ["decoder", "encoder"])
def test_a_classifier_equals_its_own_forward_pass(fork, kind):
    if kind == "decoder":
        tokenizer, config = (
            tiny.make_tokenizer(text="other words"),
            tiny.make_config("llama", num_labels=1, pad_token_id=1),
        )
    else:
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "sum", "is", "apples"]
        tokenizer = BertTokenizer(vocab={word: i for i, word in enumerate(words)})
        config = BertConfig(
            vocab_size=9,
            hidden_size=16,
            num_hidden_layers=1,
            num_attention_heads=2,
            num_labels=3,
            initializer_range=0.5,
        )
    model = AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained("classifier")
    tokenizer.save_pretrained("classifier")
    scores = torch.tensor(rewards.ClassifierReward(model="classifier").score([fork])[0])
    for text, score in zip(TEXTS, scores, strict=True):
        if kind == "decoder":
            chat = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": text}]
            expected = model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits[0, 0]
        else:
            expected = model(**tokenizer(QUESTION, text, return_tensors="pt")).logits[0].softmax(0)[1].logit()
        assert score.item() == pytest.approx(expected.item(), abs=1e-3)


@pytest.mark.parametrize("quantization", ["8bit", "4bit"])
def test_a_quantized_reward_model_scores_like_the_full_one(fork, models, quantization):
    options = {"model": models("llama", hidden_size=64, initializer_range=0.05), "tag": 5, "good": 6, "bad": 7}
    reward = rewards.StepTagReward(**options, quantization=quantization)
    assert reward.score([fork])[0] == pytest.approx(rewards.StepTagReward(**options).score([fork])[0], abs=0.2)
    assert any("bitsandbytes" in type(module).__module__ for module in reward._network.modules())


def test_a_missing_head_and_foreign_tag_ids_are_refused(fork, llama):
    with pytest.raises(CGPOError, match=r"lacks the weights score\.weight"):
        rewards.ClassifierReward(model=llama).score([fork])
    with pytest.raises(CGPOError, match=r"lacks the weights score\.0"):
        rewards.QwenMathPRM(model=tiny.save_qwen_prm("headless", with_head=False)[0]).score([fork])
    with pytest.raises(CGPOError, match="decodes the good id 648 as 'к'"):
        rewards.MathShepherd(model=tiny.save_step_tag_model("prm", (12902, 648, 387), "ки")).check([])
    with pytest.raises(CGPOError, match="outside the vocabulary"):
        rewards.ASPRML(model=llama).check([])


def test_a_fork_past_the_reward_models_context_is_not_scored(fork, models):
    reward = rewards.StepTagReward(model=models("llama", max_position_embeddings=24), tag=5, good=6, bad=7)
    assert reward.score([fork]) == [None]


def test_a_preset_keeps_to_the_length_that_it_was_trained_on(fork, llama, monkeypatch):
    assert rewards.ASPRML.trained_length == rewards.ASPRMD.trained_length == 8192
    reward = rewards.StepTagReward(model=llama, tag=5, good=6, bad=7)
    assert reward.score([fork]) != [None]
    monkeypatch.setattr(rewards.StepTagReward, "trained_length", 24)
    assert reward.score([fork]) == [None]
