"""The anchor of a cloned policy: its limit, and that it holds against a loss which pulls away."""

import numpy as np
import pytest
import torch
from toys import Counter

import rollick
from rollick.learning.anchor_limit import AnchorLimit


def limit_after(returns):
    """A limit whose blocks have these mean returns, ten gradient steps apart."""
    limit = AnchorLimit(first=0.01, n_steps=1000, origin=0, block_start=0)
    for number, mean in enumerate(returns, start=1):
        limit.note_episodes(2 * mean, 2, num_updates=10 * number, kl=0.5)
    return limit


def test_the_limit_widens_tenfold_in_each_fifth_of_its_steps():
    limit = limit_after([100] * 60)
    assert [limit.at(steps) for steps in (0, 200, 600)] == pytest.approx([0.01, 0.1, 10])
    assert not limit.is_over(999)
    assert limit.is_over(1000)


def test_a_fallen_return_sets_the_limit_back_to_a_tenth_of_the_kl():
    assert limit_after([100] * 59 + [91]).at(600) == pytest.approx(10)
    fallen = limit_after([100] * 59 + [89])
    assert [fallen.at(600), fallen.at(800)] == pytest.approx([0.05, 0.5])
    assert not fallen.is_over(1000)
    assert limit_after([100] * 59 + [89, 20]).at(600) == pytest.approx(0.05)  # those episodes began before the setback
    assert limit_after([50, 150] * 29 + [50, 10]).at(600) == pytest.approx(10)  # the clone's own returns vary as much


class Contrary(rollick.OffPolicyAlgorithm):
    """Its loss wants option 1 at any price."""

    def loss(self, batch):
        return -1000 * self.policy(batch)[0].logits[:, 1].exp().mean()


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_the_policy_stays_at_the_limit_against_any_loss_and_is_then_let_go(engine):
    settings = {"learning_starts": 0, "batch_size": 8, "learning_rate": 3e-3, "policy_kwargs": {"net_arch": []}}
    model = Contrary("MlpPolicy", lambda: Counter(1), engine=engine, gradient_steps=20, seed=0, **settings)
    data = rollick.Dataset.from_arrays(np.zeros((100, 1)), np.arange(100) % 2)
    n_steps = 1600 if engine == "fused" else 100
    model.pretrain(data, held_out=0, n_epochs=1, learning_rate=1e-9, anchor_steps=n_steps, progress_bar=False)
    model.learn(n_steps // 80)
    metrics = model.logger.name_to_value
    chance = model.inspect(np.zeros(1)).probs[1]
    kl = torch.nn.functional.kl_div(torch.tensor([1 - chance, chance]).log(), torch.full((2,), 0.5), reduction="sum")
    if engine == "fused":
        assert metrics["train/anchor_limit"] == pytest.approx(0.01 * 1e5 ** (380 / 1600))
        assert 0.3 < kl / metrics["train/anchor_limit"] < 1.7
    assert metrics["train/anchor_kl"] == pytest.approx(kl.item(), abs=0.03)

    model.learn(n_steps // 20)
    assert model.parts.learner.pretrained.anchor is None
    assert model.inspect(np.zeros(1)).probs[1] > (0.98 if engine == "fused" else chance)
