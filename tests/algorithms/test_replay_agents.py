"""What holds for all five off-policy algorithms."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from replay_toys import Script, Wander, wander_with_reals
from toys import Counter, assert_same_weights

import rollick
from rollick import DDPG, DQN, SAC, TD3, ConfigError, Rainbow, RollickError, Sampler, Steps

NOISE = {"noise_type": "ornstein-uhlenbeck", "noise_std": 0.3}
OPTIONS = {DQN: {"double_q": True, "dueling": True}, Rainbow: {}, SAC: {}, TD3: NOISE, DDPG: {}}
kinds = pytest.mark.parametrize("kind", OPTIONS)


def make(kind, env=None, **settings):
    small = {"learning_starts": 12, "batch_size": 8, "buffer_size": 90, "policy_kwargs": {"net_arch": [16]}, "seed": 0}
    env = env or (Wander if issubclass(kind, DQN) else wander_with_reals)
    return kind("MlpPolicy", env, **small | {"backend": "inline"} | OPTIONS[kind] | settings)


def observations(n=20):
    env = Wander()
    rows = [env.reset(seed=seed)[0] for seed in range(n)]
    obs = {
        "x": np.array([own["x"] for own in rows]),
        "rest": tuple(map(np.array, zip(*(own["rest"] for own in rows), strict=True))),
    }
    return obs, rows


@pytest.mark.parametrize(
    ("settings", "steps", "updates"),
    [
        ({"updates_per_step": 0.02, "train_freq": 10}, 1000, 20),
        ({"updates_per_step": 0.1, "train_freq": 1}, 10, 1),
        ({"updates_per_step": 1.5, "train_freq": 1, "n_envs": 3}, 9, 13),
        ({"updates_per_step": 0.5, "train_freq": 1, "learning_starts": 10}, 20, 5),
        ({"updates_per_step": 0}, 20, 0),
        ({"gradient_steps": 0}, 20, 0),
        ({"gradient_steps": 3, "train_freq": (4, "step"), "n_envs": 2}, 40, 15),
        ({"gradient_steps": -1, "train_freq": 4, "n_envs": 2, "learning_starts": 8}, 40, 32),
        ({"gradient_steps": 2, "train_freq": (2, "episode")}, 30, 10),
        ({"gradient_steps": -1, "train_freq": [1, "episode"], "n_envs": 2}, 30, 30),
    ],
)
def test_the_update_ratio(settings, steps, updates):
    model = make(DQN, Counter, **{"learning_starts": 0} | settings).learn(steps)
    assert (model.num_timesteps, model.num_updates) == (steps, updates)


@pytest.mark.parametrize(
    ("kind", "own"), [(DQN, {}), (Rainbow, {}), (SAC, {}), (SAC, {"use_sde": True, "sde_sample_freq": 2}), (TD3, {})]
)
def test_every_backend_gives_the_same_weights(kind, own):
    settings = {"n_envs": 3, "train_freq": 3, "n_steps": 2, "prioritized_replay": True, "normalize": True}
    settings |= own | {"engine": "fused"}
    first = make(kind, frame_stack=2, **settings).learn(135)
    for backend, n_workers in [("inline", 1), ("thread", 3), ("process", 2)]:
        with make(kind, frame_stack=2, backend=backend, n_workers=n_workers, **settings) as other:
            assert_same_weights(first, other.learn(135))
    with pytest.raises(AssertionError):
        assert_same_weights(first, make(kind, frame_stack=2, seed=1, **settings).learn(135))


@pytest.mark.parametrize(("kind", "settings"), [(Rainbow, {}), (SAC, {"use_sde": True})])
@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_an_updates_noise_comes_from_the_seed_alone(engine, kind, settings):
    before = torch.get_rng_state()
    first = make(kind, engine=engine, **settings).learn(24)
    assert torch.equal(torch.get_rng_state(), before)
    with torch.random.fork_rng():
        torch.manual_seed(5)
        assert_same_weights(first, make(kind, engine=engine, **settings).learn(24))


@kinds
def test_the_low_level_route_is_what_learn_does(kind):
    settings = {"train_freq": 4, "gradient_steps": 2, "n_envs": 2, "frame_stack": 2, "normalize": True}
    whole, parts = make(kind, **settings).learn(40), make(kind, **settings)
    with Sampler(parts.parts.environments.env, 2, backend="inline", seed=0) as sampler:
        updates = [parts.update(sampler.collect(parts.policy, Steps(4)), 1 - done / 40) for done in range(8, 41, 8)]
    assert [update.gradient_steps for update in updates] == [0, 2, 2, 2, 2]
    assert updates[-1].metrics["train/n_updates"] == parts.num_updates == 8
    assert updates[-1].metrics["train/loss" if issubclass(kind, DQN) else "train/critic_loss"] > 0
    assert len(parts.replay_buffer) == parts.num_timesteps == 40
    assert_same_weights(whole, parts)


@kinds
def test_a_loaded_model_acts_and_learns_as_the_saved_one(kind):
    model = make(kind, normalize=True, train_freq=2, learning_rate=rollick.LinearSchedule(1e-2, 1e-3)).learn(30)
    model.save("agent")
    loaded, other_engine = rollick.load("agent"), kind.load("agent", engine="torch")
    assert (type(loaded), len(loaded.replay_buffer)) == (kind, 0)
    obs, _ = observations()
    masks = np.ones((20, 4)) if issubclass(kind, DQN) else None
    actions = [own.predict(obs, deterministic=True, action_masks=masks)[0] for own in (model, loaded, other_engine)]
    np.testing.assert_array_equal(actions[0], actions[1])
    np.testing.assert_allclose(actions[0], actions[2], atol=1e-5)

    model.replay_buffer.reset()
    with Sampler(model.parts.environments.env, backend="inline", seed=9) as sampler:
        for _ in range(3):
            rollout = sampler.collect(model.policy, Steps(9))
            assert model.update(rollout, 0.5) == loaded.update(rollout, 0.5)
    assert_same_weights(model, loaded)


@kinds
def test_predict_explores_on_request_for_one_observation_or_many(kind):
    exploring = {DQN: {"exploration_final_eps": 0.5}, DDPG: NOISE}.get(kind, {})
    model, (obs, rows) = make(kind, **exploring).learn(24), observations()
    mask = [1, 1, 0, 1] if issubclass(kind, DQN) else None

    def many(deterministic):
        return model.predict(obs, deterministic=deterministic, action_masks=mask and [mask] * 20)[0]

    def singly(deterministic):
        return np.array([model.predict(own, deterministic=deterministic, action_masks=mask)[0] for own in rows])

    np.testing.assert_allclose(many(True), singly(True), atol=1e-6)
    for explored in (many(False), singly(False)):
        assert not np.allclose(explored, many(True))
        assert all(model.action_space.contains(action) for action in explored)
        assert mask is None or 4 not in explored


def test_priorities_follow_the_errors_and_beta_rises_to_one():
    settings = {"prioritized_replay": True, "prioritized_replay_alpha": 1, "learning_starts": 0, "batch_size": 64}
    model = make(DQN, lambda: Script([1, 3], ["terminated"]), gamma=0, learning_rate=0, train_freq=2, **settings)
    for parameter in model.policy.parameters():
        parameter.data.zero_()
    model.learn(2)
    np.testing.assert_allclose(np.bincount(model.replay_buffer.sample(400)["t"]), [100, 300], atol=1)
    model.replay_buffer.reset()
    with Sampler(model.parts.environments.env, backend="inline") as sampler:
        model.update(sampler.collect(model.policy, Steps(2)))
        for progress, beta in [(1, 0.4), (0.5, 0.7), (0, 1)]:
            # Huber's losses are 0.5 and 2.5, in a quarter and three quarters of the draws.
            loss = model.update(sampler.collect(model.policy, lambda _: None), progress).metrics["train/loss"]
            assert loss == pytest.approx(0.25 * 0.5 + 0.75 * 2.5 / 3**beta, rel=0.03)


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_replay_keeps_raw_values_and_normalises_what_it_draws(engine):
    model = make(
        DQN, lambda: Script([100, 300]), normalize=True, gamma=0, learning_rate=0, engine=engine, batch_size=4000
    )
    for parameter in model.policy.parameters():
        parameter.data.zero_()
    model.learn(16)
    assert model.logger.name_to_value["train/loss"] == pytest.approx((0.5 + 2.5) / 2, rel=0.05)
    batch = model.replay_buffer.sample(50)
    assert (set(batch["reward"]), set(batch["obs"][:, 0])) == ({100, 300}, {0, 1})


class Huge(Script):
    action_space = spaces.Box(-1, 1, (1,))


@pytest.mark.parametrize("engine", ["fused", "torch"])
@pytest.mark.parametrize("kind", [DQN, SAC, TD3])
def test_divergence_stops_before_the_weights_are_spoilt(kind, engine):
    model = make(kind, lambda: (Script if kind is DQN else Huge)([1.0]), engine=engine)
    for name, parameter in model.policy.named_parameters():
        if "target" in name:
            parameter.data.fill_(3e38)
    before = model.policy.copy_of_weights()
    with pytest.raises(RollickError, match="NaN or infinite at update 1,"):
        model.learn(20)
    np.testing.assert_equal(model.policy.copy_of_weights(), before)


@pytest.mark.parametrize(
    ("kind", "space", "message"),
    [
        (DQN, spaces.Box(-1, 1), "Discrete action space.* Use PPO, A2C, TRPO, ARS, SAC, TQC, CrossQ, TD3, DDPG"),
        (Rainbow, spaces.MultiDiscrete([2, 2]), r"Rainbow needs .* Use PPO, A2C, TRPO, ARS\."),
        (SAC, spaces.Discrete(2), "Box action space.* Use PPO, A2C, TRPO, ARS, DQN, Rainbow, QRDQN, PQN"),
        (TD3, spaces.Box(-np.inf, 1), r"finite bounds.* Use PPO, A2C, TRPO, ARS\."),
        (DDPG, spaces.Box(0, 5, dtype=int), r"of floats.* Use PPO, A2C, TRPO, ARS\."),
    ],
)
def test_a_wrong_action_space_names_the_algorithms_that_fit(kind, space, message):
    with pytest.raises(ConfigError, match=message):
        make(kind, lambda: Wander(space))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"buffer_size": 10**13}, r"needs [\d,.]+ GB.*Lower buffer_size"),
        ({"train_freq": (1, "episodes")}, "Did you mean 'episode'"),
        ({"train_freq": 0}, "train_freq=0"),
        ({"gradient_steps": -2}, "gradient_steps=-2"),
        ({"gradient_steps": 4, "updates_per_step": 0.5}, "only with updates_per_step=None"),
        ({"updates_per_step": -1}, "updates_per_step=-1"),
        ({"prioritized_replay_alpha": 0.2}, "only with prioritized_replay=True"),
        ({"replay_buffer_class": dict}, "one buffer"),
        ({"max_staleness": 2}, "max_staleness"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ConfigError, match=message):
        make(SAC, **settings)
