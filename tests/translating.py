"""Running functions and environments both in Python and compiled."""

import copy
from types import SimpleNamespace

import numpy as np

from rollick.envs.translator.fleet import Fleet


def _call(subject):
    return subject.function(*subject.args)


def compiled(function, *args):
    """A fleet with one entry, "call". Its arguments are no constants, since a second subject has others."""
    subject = SimpleNamespace(function=function, args=args)
    other = SimpleNamespace(function=function, args=tuple(map(_another, args)))
    return Fleet([subject, other], {"call": _call}, keeps_results=True)


def _another(value):
    if type(value) is bool or isinstance(value, np.bool_):
        return type(value)(not value)
    if type(value) in (int, float) or isinstance(value, np.number):
        return type(value)(1 if value != 1 else 2)
    return copy.deepcopy(value)


def same(function, *args):
    """Assert that Python and compiled code give the same result and leave the same arguments. Returns the result."""
    fleet = compiled(function, *args)
    fleet.check(0, "call")
    return fleet.result(0)


class Player:
    """An environment, and the action for its next step."""

    def __init__(self, env, seed):
        self.env = env
        env.reset(seed=seed)
        env.action_space.seed(seed)
        self.action = env.action_space.sample()


def _step(player):
    return player.env.step(player.action)


def _reset(player):
    return player.env.reset()


def play(make, steps=60, seed=0, choose=None, every=1):
    """Check an environment against Python, with random actions. Returns its fleet."""
    players = [Player(make(), seed), Player(make(), seed + 1)]
    player = players[0]
    for _ in range(20):  # so that the action is no constant
        players[1].action = players[1].env.action_space.sample()
        if repr(players[1].action) != repr(player.action):
            break
    fleet = Fleet(players, {"step": _step, "reset": _reset}, keeps_results=True)
    fleet.check(0, "reset")
    for _ in range(steps):
        player.action = choose(player.env, fleet.result(0)) if choose else player.env.action_space.sample()
        fleet.pull(0)
        fleet.check(0, "step")
        _, _, terminated, truncated, _ = fleet.result(0)
        if terminated or truncated:
            fleet.check(0, "reset")
    return fleet
