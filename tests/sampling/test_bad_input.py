import functools
import os

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from toys import Counter, zeros
from worlds import BACKENDS, Faulty, Informative, Strict, explode

from rollick import ConfigError, EnvError, Episodes, RollickError, Sampler, Steps, View


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("CartPol-v1", {}, "No environment 'CartPol-v1'.*Did you mean 'CartPole-v1'"),
        ("no_such_module:Env-v0", {}, "module of the environment.*can't be imported"),
        (3, {}, "env=3 is not valid"),
        ([], {}, "The list has 0"),
        ([Counter, Counter], {"n_envs": 3}, "2 environments, but n_envs is 3"),
        (Counter(), {"n_envs": 2}, "Give an id or a function"),
        (2 * [Counter()], {}, "one environment instance twice"),
        (lambda env=Counter(): env, {"n_envs": 2, "backend": "inline"}, "instance in use"),  # noqa: B008
        (lambda env=Counter(): env, {"n_envs": 2, "backend": "thread", "n_workers": 2}, "instance in use"),  # noqa: B008
        (lambda: None, {}, "returned None, which is no environment"),
        (["CartPole-v1", "Acrobot-v1"], {}, "Environment 1 has the observation space.*spaces may not"),
        (["CartPole-v1", "Acrobot-v1"], {"backend": "inline"}, "Environment 1 has the observation space"),
        (Counter, {"n_envs": 0}, "n_envs=0.*1 or more"),
        (Counter, {"n_envs": 2, "n_workers": 3}, "n_workers=3.*only 2"),
        (Counter, {"backend": "proces"}, "Did you mean 'process'"),
        (Counter, {"seed": -1}, "seed=-1"),
        (Counter, {"views": {"x": View("ob", -1)}}, "unknown column 'ob'. Did you mean 'obs'"),
        (Counter, {"views": {"x": "obs"}}, "must be a rollick.View"),
        (Counter, {"views": {"reward": View("obs")}}, "name of a built-in column"),
        (Counter, {"columns": {"reward": 0.0}}, "'reward' is taken"),
        (Counter, {"columns": {"note": "text"}}, "must be numeric"),
        (Counter, {"info_keys": "count"}, "a list of keys"),
        (Counter, {"fallback_action": 0}, "has no action mask"),
    ],
)
def test_bad_arguments_are_refused_at_construction(env, options, message):
    with pytest.raises(ConfigError, match=message):
        Sampler(env, **options)


@pytest.mark.parametrize("kind", [Steps, Episodes])
@pytest.mark.parametrize("n", [0, -1, 1.5, True, "3", None, np.inf])
def test_a_bound_is_a_positive_whole_number(kind, n):
    with pytest.raises(ConfigError, match=rf"{kind.__name__}\(.*1 or more"):
        kind(n)


@pytest.mark.parametrize(("actor", "bound"), [(zeros, 10), (zeros, Steps), (None, Steps(1))])
def test_a_refused_collection_does_no_work(actor, bound):
    with Sampler(Counter) as sampler:
        with pytest.raises(ConfigError, match="is not valid"):
            sampler.collect(actor, bound)
        assert sampler.collect(zeros, Steps(1))[0].start == 0


@pytest.mark.parametrize(
    "space", [spaces.Text(5), spaces.Sequence(spaces.Discrete(2)), spaces.Graph(spaces.Discrete(2), None)]
)
def test_an_unsupported_space_is_named_by_its_path(space):
    nested = spaces.Dict(inner=spaces.Tuple((spaces.Discrete(2), space)))
    with pytest.raises(ConfigError, match=r"(?s)obs\['inner'\]\[1\].*TransformObservation"):
        Sampler(lambda: Strict(observation_space=nested))
    with pytest.raises(ConfigError, match=r"(?s)action\['inner'\]\[1\].*TransformAction"):
        Sampler(lambda: Strict(action_space=nested))


@pytest.mark.parametrize("backend", [*BACKENDS, "auto"])
def test_an_environment_that_raises_while_being_built(backend):
    with pytest.raises(EnvError, match=r"(?s)Environment 2 raised ZeroDivisionError while being built.*in explode"):
        Sampler([Counter, Counter, explode], backend=backend, n_workers=2)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_environment_that_raises_later(backend):
    sampler = Sampler([Counter, Counter, functools.partial(Faulty, explode)], backend=backend, n_workers=2)
    with pytest.raises(EnvError, match=r"(?s)Environment 2 raised ZeroDivisionError at step 2.*in explode.*melted"):
        sampler.collect(zeros, Steps(10))
    with pytest.raises(RollickError, match="closed"):
        sampler.collect(zeros, Steps(1))
    sampler.close()


def test_a_worker_that_dies_names_the_environment():
    with Sampler([Counter, lambda: Faulty(lambda _: os._exit(3))], backend="process", n_workers=1) as sampler:  # noqa: SIM117
        with pytest.raises(EnvError, match=r"Environment 1 .*exited with code 3"):
            sampler.collect(zeros, Steps(10))


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (0, np.zeros(2, np.float32), r"obs has shape \(2,\), but \(1,\)"),
        (0, 1.0, r"obs has shape \(\), but \(1,\)"),
        (0, None, "obs is not an array of numbers"),
        (0, np.float32([np.nan]), "obs holds nan"),
        (1, np.inf, "the reward is inf"),
        (1, None, "the reward is not an array of numbers"),
        (1, np.ones(2), r"the reward has shape \(2,\)"),
        (4, {"action_mask": [1, 1]}, "first reset gave none"),
    ],
)
def test_a_bad_result_names_environment_and_step(place, value, message):
    envs = [Counter(), Faulty(lambda result: result.__setitem__(place, value))]
    with Sampler(envs) as sampler, pytest.raises(EnvError, match=f"Environment 1, at step 2: .*{message}"):
        sampler.collect(zeros, Steps(5))


def test_an_environment_with_the_old_interface():
    class Old(Counter):
        def reset(self, **options):
            return super().reset(**options)[0]

    with pytest.raises(EnvError, match=r"reset\(\) must return \(observation, info\)"):
        Sampler(Old)
    with (
        Sampler(Faulty(list.pop)) as sampler,
        pytest.raises(EnvError, match=r"(?s)at step 2: step\(\) must return \(observation, reward, terminated,"),
    ):
        sampler.collect(zeros, Steps(5))


def test_an_info_key_that_is_missing():
    with Sampler(Informative, info_keys=["bonus"]) as sampler, pytest.raises(EnvError, match="give a default"):
        sampler.collect(zeros, Steps(1))


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (0, r"action has shape \(\), but \(2,\)"),
        ([0.5, 1], "action holds 0.5"),
        (None, "action is not an array"),
        ([0, 2], "Environment 1, at step 0: action holds 2, which is outside Discrete"),
        ({"actions": [0, 0]}, "none is 'action'"),
        ({"action": [0, 0], "reward": [1, 1]}, "'reward' is the name of a built-in column"),
        ({"action": [0, 0], "extra": [1, 2, 3]}, r"extra has shape \(3,\)"),
        ({"action": [0, 0], "extra": 1.0}, r"extra has shape \(\)"),
    ],
)
def test_an_actors_answer_is_never_broadcast(answer, message):
    with Sampler(Counter, 2, backend="inline") as sampler, pytest.raises(RollickError, match=message):
        sampler.collect(lambda batch: answer, Steps(1))


def test_a_declared_column_must_be_returned():
    with Sampler(Counter, columns={"state": 0.0}) as sampler, pytest.raises(ConfigError, match="doesn't return"):
        sampler.collect(zeros, Steps(1))


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_actors_own_error_comes_through(backend):
    with Sampler(Counter, backend=backend) as sampler, pytest.raises(ZeroDivisionError, match="melted"):
        sampler.collect(explode, Steps(1))


def test_a_factory_that_cannot_be_sent_to_a_process():
    generator = (env for env in [gymnasium.make("CartPole-v1")])
    with pytest.raises(ConfigError, match=r"can't be sent to a worker process.*backend='thread'"):
        Sampler(lambda: next(generator), backend="process")


def test_only_stored_columns_can_be_edited():
    with Sampler(Counter) as sampler:
        trajectory = sampler.collect(zeros, Steps(3))[0]
    with pytest.raises(ValueError, match="read-only"):
        trajectory["next_obs"][0] = 5
    with pytest.raises(ConfigError, match="not a stored column"):
        trajectory["next_obs"] = trajectory["obs"]
    with pytest.raises(ConfigError, match=r"reward has shape \(2,\)"):
        trajectory["reward"] = [1, 2]
    with pytest.raises(KeyError, match="Did you mean 'reward'"):
        trajectory["rewards"]
