"""Hindsight replay. Targets are worked out by hand from what `goal_toys.Route` shows."""

import collections
import contextlib
import functools

import gymnasium
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from goal_toys import LONGEST, PIT, EndingRoute, Route, SilentlyEndingRoute, TollRoute, toll
from gymnasium import spaces
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

import rollick
from rollick import ConfigError, EnvError, GoalSelectionStrategy, HerReplayBuffer, View
from rollick.experience.views import Reader
from rollick.kernels.records import CLOSED

GAMMA = 0.5
WITH_INFO = {"info_keys": ["toll"], "replay_buffer_kwargs": {"copy_info_dict": True}}


def make(env, algorithm=rollick.DQN, **settings):
    usual = {"seed": 0, "gamma": GAMMA, "batch_size": 20, "learning_starts": 0, "train_freq": 5, "engine": "torch"}
    usual |= {"policy_kwargs": {"net_arch": [8]}, "replay_buffer_class": HerReplayBuffer}
    return algorithm("MultiInputPolicy", env, **usual | settings)


def watching(batches):
    """A class of DQN that adds each minibatch to this list. Its tensors are copies, so they can be read later."""

    class Watched(rollick.DQN):
        def loss(self, batch):
            batches.append(batch)
            return super().loss(batch)

    return Watched


def batches_of(env, steps, **settings):
    batches = []
    make(env, watching(batches), **settings).learn(steps)
    return batches


def drawn_rows(batches):
    """For each row: its route, step, own goal, present goal, the step that follows its window, reward and discount."""
    for batch in batches:
        obs = batch["obs"]
        assert torch.equal(obs["desired_goal"], batch.next["obs"]["desired_goal"])
        numbers = [obs["t"], obs["own_goal"], obs["desired_goal"], batch.next["obs"]["t"]]
        whole = [number[:, 0].long().tolist() for number in numbers]
        yield from zip(obs["route"].tolist(), *whole, batch.rewards.tolist(), batch.discounts.tolist(), strict=True)


def same_weights(first, second, **tolerances):
    tolerances = tolerances or {"atol": 0, "rtol": 0}
    torch.testing.assert_close(first.policy.state_dict(), second.policy.state_dict(), **tolerances)


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_goals_are_drawn_evenly_from_what_the_strategy_names(strategy):
    options = {"goal_selection_strategy": strategy, "n_sampled_goal": 9}
    batches = batches_of(Route, 1, train_freq=LONGEST, batch_size=14_000, replay_buffer_kwargs=options)
    goals = collections.defaultdict(list)
    rows = list(drawn_rows(batches))
    route, _, own_goal, *_ = rows[0]  # there is one episode
    for _, t, _, goal, *_ in rows:
        goals[t].append(goal)
    for t in range(LONGEST):
        candidates = {"future": route[t + 1 :], "final": route[-1:], "episode": route[1:]}[strategy]
        for goal in range(5):
            expected = 0.9 * candidates.count(goal) / len(candidates) + 0.1 * (goal == own_goal)
            found = goals[t].count(goal) / len(goals[t])
            assert found == pytest.approx(expected, abs=0.04 if expected else 0)


@pytest.mark.parametrize("n_steps", [1, 3])
@pytest.mark.parametrize(("env", "settings"), [(Route, {}), (EndingRoute, {}), (TollRoute, WITH_INFO)])
def test_a_window_has_the_rewards_and_the_ending_of_its_new_goal(env, settings, n_steps):
    batches = batches_of(env, 80, n_steps=n_steps, n_envs=2, train_freq=2, buffer_size=26, **settings)
    kinds = set()
    for route, t, own_goal, goal, end, reward, discount in drawn_rows(batches):
        assert goal == own_goal or goal in route[t + 1 :]
        assert t < end <= t + n_steps
        steps = range(t + 1, end + 1)
        rewards = [-abs(route[step] - goal) - (toll(step) if env is TollRoute else 0) for step in steps]
        assert reward == sum(GAMMA**k * each for k, each in enumerate(rewards))
        terminates = [env is EndingRoute and route[step] in (goal, PIT) for step in steps]
        assert not any(terminates[:-1])
        assert discount == (0 if terminates[-1] else GAMMA ** len(steps))
        kinds.add((route[end] == goal, route[end] == own_goal, end - t == n_steps))
    assert {(True, False, True), (False, False, True)} <= kinds


def test_reaching_the_old_goal_ends_nothing_under_a_new_one():
    options = {"goal_selection_strategy": "episode"}
    rows = drawn_rows(batches_of(EndingRoute, 150, replay_buffer_kwargs=options))
    discounts = [discount for route, _, own_goal, goal, end, _, discount in rows if route[end] == own_goal != goal]
    assert set(discounts) == {GAMMA}


def test_no_goal_comes_from_older_rows_that_have_the_same_place_in_their_run():
    class Far(Route):
        def reset(self, **arguments):
            super().reset(**arguments)
            self.route[:] = 5  # no other route has that place
            return self.shown(), {}

    batches = []
    # The second run begins just where the ring does, so each of its rows is numbered like the one that it replaces.
    model = make(Route, watching(batches), buffer_size=13, train_freq=1, batch_size=100).learn(13)
    model.set_env(Far)
    model.learn(3)
    goals = {goal for route, _, own_goal, goal, *_ in drawn_rows(batches) if route[0] == 5 and goal != own_goal}
    assert goals == {5}


def test_views_see_the_new_goal_and_its_rewards():
    views = {"paid": View("reward", "-2:-1"), "to_come": View("reward", 2, use="training")}
    for batch in batches_of(Route, 28, train_freq=LONGEST, frame_stack=3, views=views, n_steps=2):
        for some in (batch, batch.next):
            frames = some["frames"]
            goals = frames["desired_goal"][:, :, 0]
            assert (goals == batch["frames"]["desired_goal"][:, :1, 0]).all()
            for i, (route, t) in enumerate(zip(frames["route"][:, 0], frames["t"][:, -1, 0].long(), strict=True)):
                rewards = [-abs(route[step] - goals[i, 0]) if 0 < step <= LONGEST else 0 for step in range(12)]
                assert some["paid"][i].tolist() == [rewards[max(t - 1, 0)], rewards[t]]
                assert some["to_come"][i] == rewards[t + 3]


@pytest.mark.parametrize("engine", ["torch", "fused"])
def test_without_new_goals_it_is_ordinary_replay_bit_for_bit(engine):
    settings = {"n_steps": 3, "normalize": True, "frame_stack": 2, "prioritized_replay": True, "gradient_steps": 3}
    settings |= {"engine": engine, "n_envs": 2, "buffer_size": 30}
    ordinary = make(EndingRoute, replay_buffer_class=None, **settings).learn(60)
    same_weights(make(EndingRoute, replay_buffer_kwargs={"n_sampled_goal": 0}, **settings).learn(60), ordinary)


def test_a_goal_that_never_moves_is_normalised_together_with_the_achieved_ones():
    class Homeward(Route):
        def reset(self, **arguments):
            super().reset(**arguments)
            self.goal[:] = 1
            return self.shown(), {}

    model = make(Homeward, normalize="obs", frame_stack=2).learn(50)
    table = model.replay_buffer.table
    obs, _ = Reader(View("obs"), table.layout).read(table, np.flatnonzero(table["_state"] == CLOSED))
    goals = np.concatenate([obs["achieved_goal"], obs["desired_goal"]])
    assert len(goals) == 100
    inputs = model.policy.inputs
    spans = {field.path: field.span for field in inputs.normalized}
    expected = [[goals.mean()] * 2, [goals.var()] * 2]
    np.testing.assert_allclose(inputs.moments[1:, spans["desired_goal",]], expected, rtol=1e-4)
    np.testing.assert_allclose(inputs.moments[1:, spans["own_goal",]], [[1, 1], [0, 0]], atol=1e-4)


def test_engines_and_workers_agree():
    env = functools.partial(TollRoute, continuous=True)
    settings = {"n_steps": 2, "gradient_steps": 3, "n_envs": 2, "normalize": True, **WITH_INFO}
    inline = make(env, rollick.TQC, engine="fused", backend="inline", **settings).learn(30)
    same_weights(make(env, rollick.TQC, **settings).learn(30), inline, atol=1e-5, rtol=1e-4)
    in_workers = make(env, rollick.TQC, engine="fused", backend="process", n_workers=1, **settings).learn(30)
    in_workers.close()
    same_weights(in_workers, inline)


def test_a_run_resumes_exactly(tmp_path):
    class Stop(rollick.Callback):
        def on_update(self, update):
            return self.model.num_timesteps < 35

    settings = {"engine": "fused", "n_steps": 2, "prioritized_replay": True, "buffer_size": 25, **WITH_INFO}
    make(TollRoute, **settings).learn(60, Stop(), checkpoint_dir=tmp_path)
    resumed = make(TollRoute, **settings).learn(60, checkpoint_dir=tmp_path)
    same_weights(resumed, make(TollRoute, **settings).learn(60))


def test_an_agent_and_its_buffer_are_saved_and_loaded(tmp_path):
    options = {"goal_selection_strategy": GoalSelectionStrategy.FINAL, "copy_info_dict": True}
    model = make(TollRoute, replay_buffer_kwargs=options, info_keys=["toll"]).learn(20)
    model.save(tmp_path / "agent")
    model.save_replay_buffer(tmp_path / "buffer")
    assert rollick.load(tmp_path / "agent").replay_buffer_class == "HerReplayBuffer"
    loaded = rollick.DQN.load(tmp_path / "agent", env=TollRoute)
    assert loaded.replay_buffer_kwargs == {"goal_selection_strategy": "final", "copy_info_dict": True}
    loaded.load_replay_buffer(tmp_path / "buffer")
    assert len(loaded.learn(10).replay_buffer) == 30


@pytest.mark.filterwarnings("ignore:Episodes of this environment terminate", "ignore:.*train_freq only as a pickle")
@pytest.mark.parametrize("form", [{}, {"discrete_obs_space": True}])
def test_sb3s_classes_environment_and_files_are_taken(tmp_path, form):
    options = {"n_sampled_goal": 2, "goal_selection_strategy": sb3.her.GoalSelectionStrategy.EPISODE}
    given = {"replay_buffer_class": sb3.HerReplayBuffer, "replay_buffer_kwargs": options, "learning_starts": 8}
    env = BitFlippingEnv(3, **form)
    sb3.DQN("MultiInputPolicy", env, buffer_size=50, **given).save(tmp_path / "theirs")
    for model in (make(env, **given), rollick.DQN.from_sb3(tmp_path / "theirs.zip", env=env, engine="torch")):
        assert model.replay_buffer_kwargs == {"n_sampled_goal": 2, "goal_selection_strategy": "episode"}
        assert model.learn(20).num_updates > 0


def test_under_a_vec_normalize_the_environment_is_asked_about_raw_goals():
    asked = []

    class Noting(Route):
        def compute_reward(self, achieved_goal, desired_goal, info):
            asked.extend(np.concatenate([achieved_goal, desired_goal]).ravel())
            return super().compute_reward(achieved_goal, desired_goal, info)

    env = VecNormalize(DummyVecEnv([Noting] * 2))
    assert batches_of(env, 40)[-1]["obs"]["desired_goal"].min() < 0
    assert set(asked) == {0, 1, 2, 3, 4}
    with pytest.raises(ConfigError, match="isn't training"):
        make(VecNormalize(DummyVecEnv([Route]), training=False)).learn(5)


@pytest.mark.parametrize(
    "vector",
    [
        gymnasium.vector.SyncVectorEnv,
        functools.partial(gymnasium.vector.AsyncVectorEnv, context="fork"),
        functools.partial(SubprocVecEnv, start_method="fork"),
    ],
)
def test_a_batched_environment_is_asked_through_its_first_member(vector):
    with contextlib.closing(vector([EndingRoute] * 2)) as env:
        rows = list(drawn_rows(batches_of(env, 40)))
    for route, _, _, goal, end, reward, discount in rows:
        assert reward == -abs(route[end] - goal)
        assert discount == (0 if route[end] in (goal, PIT) else GAMMA)
    assert any(goal != own_goal for _, _, own_goal, goal, *_ in rows)


class NestedRoute(gymnasium.ObservationWrapper):
    def __init__(self):
        super().__init__(Route())
        goal = spaces.Dict(place=self.observation_space["desired_goal"], is_odd=spaces.Discrete(2))
        parts = {"achieved_goal": goal, "desired_goal": goal, "action_mask": spaces.MultiBinary(2)}
        self.observation_space = spaces.Dict(self.observation_space.spaces | parts)

    def observation(self, obs):
        goals = {key: {"place": obs[key], "is_odd": int(obs[key][0]) % 2} for key in ("achieved_goal", "desired_goal")}
        return obs | goals | {"action_mask": np.int8([1, obs["t"][0] % 2])}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.env.compute_reward(achieved_goal["place"], desired_goal["place"], info)


def test_nested_goals_change_as_a_whole_and_masks_stay():
    for batch in batches_of(NestedRoute, 30):
        obs = batch.next["obs"]
        goal = obs["desired_goal"]
        assert torch.equal(goal["is_odd"], goal["place"][:, 0].long() % 2)
        assert torch.equal(batch.rewards, -(obs["achieved_goal"]["place"] - goal["place"]).abs()[:, 0])
        assert torch.equal(batch.next["mask"][:, 1], obs["t"][:, 0] % 2 == 1)
    assert (goal["place"] != obs["own_goal"]).any()


class AbstractlyEndingRoute(SilentlyEndingRoute):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        raise NotImplementedError


@pytest.mark.parametrize("env", [SilentlyEndingRoute, AbstractlyEndingRoute])
def test_endings_stay_as_they_were_with_a_warning_where_the_environment_cant_say(env):
    with pytest.warns(UserWarning, match="no compute_terminated") as caught:
        rows = list(drawn_rows(batches_of(env, 40)))
    assert len(caught) == 1
    for route, _, own_goal, _, end, _, discount in rows:
        assert discount == (0 if route[end] in (own_goal, PIT) else GAMMA)


class NeverEnding(EndingRoute):
    def ends(self, obs):
        return False


class Restless(Route):
    """Like AntMaze-v3, it moves its goal when `compute_terminated` finds that reached."""

    def compute_terminated(self, achieved_goal, desired_goal, info):
        if achieved_goal == desired_goal:
            self.goal = np.float32([self.np_random.integers(4)])
        return False


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Restless, "changed the environment's attributes"),
        (lambda: gymnasium.wrappers.TransformReward(Route(), lambda reward: reward - 1), "compute_reward gives"),
        (NeverEnding, "compute_terminated is true"),
    ],
)
def test_methods_that_contradict_the_real_steps_are_warned_of(env, message):
    with pytest.warns(UserWarning, match=message):
        make(env).learn(40)


def route_with(**members):
    return type("Odd", (Route,), members)


def in_batches(result):
    """A `compute_reward` that gives this for a batch, and is sound within `step`."""
    return lambda self, achieved, desired, info: [0.0] if len(info) == 1 else result(achieved)


def with_goal_space(space):
    env = Route()
    env.observation_space["desired_goal"] = space
    return env


@pytest.mark.parametrize(
    ("env", "settings", "error", "message"),
    [
        ("CartPole-v1", {}, ConfigError, "has no 'desired_goal'"),
        (lambda: with_goal_space(spaces.Box(0, 5, (1,), np.float64)), {}, ConfigError, "same shape and type"),
        (route_with(compute_reward=in_batches(np.sum)), {}, EnvError, r"shape \(\) for 20 steps"),
        (route_with(compute_reward=in_batches(lambda goal: goal * np.nan)), {}, EnvError, "returned nan"),
        (route_with(compute_terminated=lambda _, goal, *__: goal[:, 0]), {}, EnvError, "IndexError.* one step at a"),
        (TollRoute, {}, EnvError, "KeyError: 'toll'.* name them in the model's info_keys"),
        (Route, {"replay_buffer_kwargs": {"copy_info_dict": True}}, ConfigError, "info_keys="),
        (Route, {"replay_buffer_kwargs": {"n_sampled_goals": 2}}, ConfigError, "n_sampled_goal'"),
        (Route, {"replay_buffer_kwargs": {"goal_selection_strategy": "random"}}, ConfigError, "not known"),
        (Route, {"replay_buffer_kwargs": {"handle_timeout_termination": False}}, ConfigError, "time limit"),
        (Route, {"replay_buffer_class": type("Mine", (sb3.HerReplayBuffer,), {})}, ConfigError, "itself"),
        (Route, {"replay_buffer_class": None, "replay_buffer_kwargs": {"n_sampled_goal": 2}}, ConfigError, "only"),
    ],
)
def test_what_cant_work_is_refused(env, settings, error, message):
    with pytest.raises(error, match=message):
        make(env, **settings).learn(10)


def test_memory_and_an_environment_without_compute_reward_are_refused():
    with pytest.raises(ConfigError, match="has seen the old goal"):
        rollick.DQN("MultiInputLstmPolicy", Route, replay_buffer_class=HerReplayBuffer)

    class Bare(gymnasium.Env):
        observation_space = Route().observation_space
        action_space = Route().action_space
        reset = lambda self, **_: (self.observation_space.sample(), {})  # noqa: E731
        step = lambda self, _: (self.observation_space.sample(), 0.0, False, False, {})  # noqa: E731

    with pytest.raises(ConfigError, match="neither Bare nor its wrappers"):
        make(Bare, learning_starts=1000).learn(10)


def test_lightning_gives_the_weights_of_learn():
    import lightning.pytorch as pl

    from rollick.integrations.lightning import AgentModule

    settings = {"gradient_steps": 2, "n_steps": 2, **WITH_INFO}
    model = make(TollRoute, **settings)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    pl.Trainer(max_epochs=2, accelerator="cpu", **quiet).fit(AgentModule(model, steps_per_epoch=15))
    same_weights(model, make(TollRoute, **settings).learn(30))


@pytest.mark.filterwarnings("ignore:Targets from")
@pytest.mark.parametrize("name", ["Rainbow", "QRDQN", "SAC", "CrossQ", "TD3", "DDPG"])
def test_every_algorithm_trains_on_new_goals(name):
    env = functools.partial(EndingRoute, continuous=name not in ("Rainbow", "QRDQN"))
    algorithm = getattr(rollick, name)
    ordinary = make(env, algorithm, replay_buffer_class=None).learn(20)
    same_weights(make(env, algorithm, replay_buffer_kwargs={"n_sampled_goal": 0}).learn(20), ordinary)
    with pytest.raises(AssertionError):
        same_weights(make(env, algorithm).learn(20), ordinary)


def test_a_rollout_of_ones_own_is_judged_by_the_models_environment():
    model = make(Route)
    with rollick.Sampler(Route, seed=1) as sampler:
        assert model.update(sampler.collect(model.policy, rollick.Steps(10))).gradient_steps == 1
        with pytest.raises(ConfigError, match="the rollout lacks some"):
            make(TollRoute, **WITH_INFO).update(sampler.collect(model.policy, rollick.Steps(10)))
