"""Ordinary Python around a model: subclasses, mocks, copies, and dropping one."""

import abc
import copy
import gc
import logging
import weakref
from typing import Generic, Protocol, TypeVar
from unittest import mock

import gymnasium as gym
import pytest

import rollick
from rollick import DQN, PPO

T = TypeVar("T")
SMALL = {"n_steps": 16, "batch_size": 16, "backend": "inline", "seed": 0}


@pytest.mark.parametrize(
    ("name", "env", "settings"),
    [
        ("PPO", "CartPole-v1", {"n_steps": 16}),
        ("TRPO", "CartPole-v1", {"n_steps": 16}),
        ("DQN", "CartPole-v1", {"learning_starts": 8}),
        ("SAC", "Pendulum-v1", {"learning_starts": 14, "batch_size": 8, "engine": "torch"}),
    ],
)
def test_a_dropped_model_closes_its_environments_without_the_garbage_collector(name, env, settings):
    closed = []

    class Closing(gym.Wrapper):
        def close(self):
            closed.append(True)

    algorithm = getattr(rollick, name)
    algorithm("MlpPolicy", env, **settings).learn(16)  # some of torch's first imports keep their callers' frames
    gc.disable()
    try:
        model = algorithm("MlpPolicy", lambda: Closing(gym.make(env)), backend="inline", **settings)
        reference = weakref.ref(model.learn(16))
        del model
        assert (reference(), closed) == (None, [True])
    finally:
        gc.enable()


def test_a_class_attribute_that_hides_a_setting_changes_no_training():
    with pytest.warns(UserWarning, match="hides that setting"):

        class Hiding(PPO):
            n_epochs = 3
            normalize_advantage = False

    hiding, plain = (kind("MlpPolicy", "CartPole-v1", n_epochs=1, **SMALL).learn(16) for kind in (Hiding, PPO))
    assert hiding.num_updates == 1
    assert hiding.logger.name_to_value["train/loss"] == plain.logger.name_to_value["train/loss"]


def test_a_models_own_attributes_come_before_those_of_a_users_class():
    class Mixin:
        logger = logging.getLogger("mine")

    class Early(Mixin, PPO):
        num_timesteps = 0

        def __init__(self):
            self.num_updates = 7
            super().__init__("MlpPolicy", "CartPole-v1", n_epochs=2, **SMALL)

    model = Early().learn(16)
    assert (model.num_timesteps, model.num_updates, type(model.logger)) == (16, 2, rollick.Logger)
    assert (Early.num_timesteps, Early.logger.name) == (0, "mine")


def test_other_bases_and_metaclasses_go_with_a_model():
    class Named(Protocol):
        def title(self): ...

    class Meta(abc.ABCMeta):
        pass

    class Mixed(Generic[T], PPO):
        pass

    class Titled(PPO, Named):
        pass

    class Made(PPO, metaclass=Meta):
        pass

    assert [kind(gamma=0.5).gamma for kind in (Mixed, Titled, Made)] == [0.5] * 3


def test_copies_of_a_model_without_an_environment_train_apart():
    template = PPO(**SMALL)
    first, second = copy.copy(template), copy.copy(template)
    first.learn(16, env="CartPole-v1")
    second.learn(32, env="Acrobot-v1")
    assert (template.num_timesteps, first.num_timesteps, second.num_timesteps) == (0, 16, 32)


def test_attributes_can_be_patched_and_replay_deleted():
    model = DQN("MlpPolicy", "CartPole-v1").learn(8)
    logger, policy = model.logger, model.policy
    with mock.patch.object(model, "logger") as stand_in, mock.patch.object(model, "policy"):
        assert model.logger is stand_in
    assert (model.logger, model.policy) == (logger, policy)
    del model.replay_buffer
    assert len(model.replay_buffer) == 0
