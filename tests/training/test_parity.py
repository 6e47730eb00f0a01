import math

import pytest
import tiny
import torch

from cgpo_lightning import CGPOModule
from cgpo_lightning.method import Branches
from cgpo_lightning.training.optimizers import learning_rate
from cgpo_lightning.training.options import ModelOptions

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_loss_gradients_and_updates_equal_plain_dpo_at_any_token_budget(models, kind):
    # The split of a step must not change its gradient.
    folder, pairs = models(kind), tiny.make_pairs(7)
    losses, gradients, weights = tiny.plain_dpo(folder, pairs)
    start = tiny.named_weights(tiny.plain_model(folder))
    for budget in (1, 70, 4096):
        seen = tiny.Gradients()
        module = tiny.fit(folder, pairs, {"token_budget": budget}, max_steps=3, callbacks=[seen])
        assert module.model.on_tree == (kind != "lfm2")
        assert tiny.metric(module, "train/loss") == pytest.approx(losses, abs=1e-4)
        assert tiny.relative_error(seen.steps[0], gradients[0]) < 1e-5
        assert tiny.relative_error(seen.steps[2], gradients[2]) < 1e-3
        # GPT-2's key bias has no true gradient, and Adam scales its rounding noise up to full steps.
        assert tiny.relative_error(tiny.weights(module), weights, start) < (3e-2 if kind == "gpt2" else 2e-3)


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_clipping_bounds_the_gradient_and_the_unclipped_norm_is_logged(llama, algorithm):
    pairs = tiny.make_pairs(3)
    gradient = tiny.plain_dpo(llama, pairs, steps=1)[1][0]
    norm = torch.nn.utils.get_total_norm(gradient.values())
    module = tiny.fit(llama, pairs, max_steps=1, gradient_clip_val=0.01, gradient_clip_algorithm=algorithm)
    state = module.trainer.optimizers[0].state
    applied = {name: state[weight]["exp_avg"] * 10 for name, weight in module.model.hf.named_parameters()}
    expected = {name: g * 0.01 / norm if algorithm == "norm" else g.clamp(-0.01, 0.01) for name, g in gradient.items()}
    assert tiny.relative_error(applied, expected) < 1e-4
    assert tiny.metric(module, "train/grad_norm") == pytest.approx([norm.item()], rel=1e-4)


def test_bf16_gradients_follow_fp32s_and_accumulate_in_fp32(models):
    folder, pairs, seen = models("llama", initializer_range=0.05), tiny.make_pairs(7), tiny.Gradients()
    tiny.fit(folder, pairs, {"token_budget": 60}, max_steps=1, precision="bf16-mixed", callbacks=[seen])
    assert {gradient.dtype for gradient in seen.steps[0].values()} == {torch.float32}
    assert tiny.relative_error(seen.steps[0], tiny.plain_dpo(folder, pairs, steps=1)[1][0]) < 0.03


def test_known_values_of_the_loss():
    branches = Branches(
        logprob=torch.tensor([-9.0, -6.0]),
        reference=torch.tensor([-9, -6 - 2 * math.log(3)]),
        length=torch.tensor([7, 4]),
        label=torch.tensor([False, True]),
        prefix=torch.tensor([0, 0]),
        prefix_count=1,
        pair_indices=torch.tensor([[1], [0]]),
    )

    def loss(**options):
        return CGPOModule("unused", beta=0.5, **options).loss(branches).item()

    assert loss() == pytest.approx(math.log(4 / 3))
    assert loss(label_smoothing=0.1) == pytest.approx(0.9 * math.log(4 / 3) + 0.1 * math.log(4))
    assert loss(nll_weight=2) == pytest.approx(math.log(4 / 3) + 2 * 6 / 4)


def test_the_schedule_is_the_usual_cosine_with_warm_up():
    from transformers import get_cosine_schedule_with_warmup

    shape = get_cosine_schedule_with_warmup(torch.optim.SGD([torch.zeros(1)]), 3, 30).lr_lambdas[0]
    assert [learning_rate(step, 30, ModelOptions(learning_rate=1)) for step in range(30)] == pytest.approx(
        list(map(shape, range(30)))
    )
    assert learning_rate(0, 1, ModelOptions(learning_rate=1)) == 1
