"""Mistakes in environments, actors and hooks that would otherwise pass unnoticed."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from tables import Together
from toys import Counter, zeros

import rollick
from rollick import PPO, ConfigError, EnvError, Episodes, Sampler, Steps, View


def test_an_end_outside_a_statistics_wrapper_is_an_episode_too():
    result = rollick.evaluate(zeros, lambda: wrappers.TimeLimit(wrappers.RecordEpisodeStatistics(Counter(9)), 4), 3)
    assert result.returns.tolist() == [4, 4, 4]


def test_each_draw_of_a_batch_is_new():
    def actor(batch):
        return {"action": zeros(batch), "draws": np.concatenate([batch.uniform(1), batch.uniform(1)], axis=1)}

    with Sampler(Counter, seed=0) as sampler:
        draws = sampler.collect(actor, Steps(1000))[0]["draws"]
    assert abs(np.corrcoef(draws.T)[0, 1]) < 0.1


def test_random_actions_are_uniform_and_within_one_sided_bounds():
    class Odd(Counter):
        action_space = spaces.Tuple([spaces.Box(0, 2, (1,), np.int64), spaces.Box(5, np.inf, (1,))])

    with Sampler(Odd, seed=0) as sampler:
        whole, real = sampler.collect("random", Steps(3000))[0]["action"]
    np.testing.assert_allclose(np.bincount(whole[:, 0]), 1000, atol=90)
    assert (real > 5).all()


class Forgetful(Counter):
    def action_masks(self):
        pass


class Wordy(Counter):
    def step(self, action):
        return *super().step(action)[:2], "False", False, {}


class Dated(Counter):
    def step(self, action):
        return *super().step(action)[:3], {}


@pytest.mark.parametrize(
    ("env", "message"),
    [(Forgetful, r"action_masks\(\) is None"), (Wordy, "terminated is not an array"), (Dated, "step.. must return")],
)
def test_a_slip_in_an_environment(env, message):
    with pytest.raises(EnvError, match=message), Sampler(env) as sampler:
        sampler.collect(zeros, Steps(1))


def test_two_wrappers_of_one_environment():
    base = Counter()
    with pytest.raises(ConfigError, match="one environment instance twice"):
        Sampler([gymnasium.Wrapper(base), gymnasium.Wrapper(base)])


def test_an_illegal_action_of_a_function_is_warned_of():
    with Sampler("Taxi-v4", seed=0) as sampler, pytest.warns(UserWarning, match="rules out"):
        sampler.collect(lambda batch: batch["mask"].argmin(1), Steps(2))


def test_a_hook_that_collects_nothing():
    with PPO("MlpPolicy", Counter, bound=lambda rollout: None) as model, pytest.raises(ConfigError, match="any step"):
        model.learn(10)


def test_rows_of_another_policy_or_of_greedy_actions():
    with PPO("MlpPolicy", Counter) as model, PPO("MlpPolicy", Counter) as other, Sampler(Counter) as sampler:
        for actor in (other.policy, model.as_actor(deterministic=True)):
            with pytest.raises(ConfigError, match="only from its own actions"):
                model.update(sampler.collect(actor, Steps(4)))


def test_shaping_rewards_that_the_policy_has_read():
    with PPO("MlpPolicy", Counter, views={"paid": View("reward", -1)}) as model, Sampler(Counter) as sampler:
        model.update(sampler.collect(model.policy, Steps(4)))
        rollout = sampler.collect(model.policy, Steps(4))
        rollout[0]["reward"][:] = -5
        with pytest.raises(ConfigError, match=r"rewards were edited.*'paid'"):
            model.update(rollout)


@pytest.mark.parametrize("engine", ["fused", "torch"])
@pytest.mark.parametrize("wide", [0.5, 0])
@pytest.mark.parametrize("origin", ["declared", "written"])
def test_a_policys_columns_keep_their_type_where_their_names_had_a_wider_one(origin, wide, engine):
    model = PPO("MlpGruPolicy", "CartPole-v1", seed=0, engine=engine, policy_kwargs={"lstm_hidden_size": 3})
    columns = {"value": wide, "log_prob": wide, "state_6": np.zeros(6, type(wide))}

    def function(batch):
        return {"action": zeros(batch)} | {name: np.array([value]) for name, value in columns.items()}

    def collected(first, **arguments):
        with Sampler("CartPole-v1", seed=0, **arguments) as sampler:
            sampler.collect(first, Steps(3))
            sampler.reset()
            return sampler.collect(model.policy, Steps(30))[0]

    with model:
        plain, met = collected(zeros), collected(function, columns=columns if origin == "declared" else None)
    for name in ("action", *columns):
        np.testing.assert_array_equal(met[name], plain[name], strict=True)


@pytest.mark.parametrize("backend", ["inline", "thread", "process"])
def test_a_hooks_rollout_keeps_the_finished_bounds_after_an_error(backend):
    class Breaks(Counter):
        def step(self, action):
            self.left = getattr(self, "left", 200) - 1
            if not self.left:
                raise OSError("broken")
            return super().step(action)

    held = []

    def hook(rollout):
        held.append(rollout)
        return Episodes(1) if rollout.steps else Steps(3)

    with pytest.raises(EnvError, match="broken"), Sampler(lambda: Breaks(1000), 2, backend=backend) as sampler:
        sampler.collect(zeros, hook)
    assert [trajectory["t"].tolist() for trajectory in held[0]] == [[0, 1, 2]] * 2


def flagged(form):
    class Flagged(Counter):
        def step(self, action):
            obs, reward, terminated, truncated, info = super().step(action)
            return obs, reward, form(terminated), form(truncated), info

    return lambda: Flagged(3)


def flagged_game(form):
    game = Together({"A": (0, 3, "terminated"), "B": (0, 3, "terminated")})
    step = game.step

    def reformed(actions):
        obs, rewards, *flags, infos = step(actions)
        return obs, rewards, *({name: form(flag) for name, flag in own.items()} for own in flags), infos

    game.step = reformed
    return game


@pytest.mark.parametrize("env", [flagged, flagged_game])
@pytest.mark.parametrize("form", [lambda flag: [flag], lambda flag: np.array([[flag]]), int, float, np.bool_])
def test_a_flag_counts_by_its_number_and_not_by_its_truth(form, env):
    def ends(form):
        with Sampler(env(form), seed=0) as sampler:
            rows = sampler.collect("random", Steps(7))[0]
        return (rows["terminated"] | rows["truncated"]).tolist()

    assert ends(form) == ends(bool) == [False, False, True] * 2 + [False]


@pytest.mark.parametrize("env", [flagged, flagged_game])
@pytest.mark.parametrize("flag", [None, {}, "", [], 2])
def test_what_is_no_flag_is_refused_even_if_it_is_false(flag, env):
    with pytest.raises(EnvError, match=r"terminated (is|has)"), Sampler(env(lambda _: flag)) as sampler:
        sampler.collect("random", Steps(1))


@pytest.mark.parametrize("spoil", [lambda result: None, lambda result: (*result, 0), lambda r: (*r[:4], None)])
def test_a_result_of_another_form_is_named(spoil):
    class Spoilt(Counter):
        def step(self, action):
            return spoil(super().step(action))

    with pytest.raises(EnvError, match=r"step.. must return .*, but returned"), Sampler(Spoilt) as sampler:
        sampler.collect(zeros, Steps(1))


def test_a_vec_env_and_a_success_read_flags_in_the_same_way():
    class Failing(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"is_success": [False]}

    with Sampler(lambda: Failing(3)) as sampler:
        assert [episode.success for episode in sampler.collect(zeros, Steps(3)).episodes] == [False]
    env = rollick.make_vec_env(flagged(lambda flag: [flag]))
    env.reset()
    assert [env.step([0])[2].tolist() for _ in range(4)] == [[False], [False], [True], [False]]
