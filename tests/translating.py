"""Running functions and environments both in Python and compiled."""

import copy
import enum
from collections import deque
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


def same_for_all(function, argument_sets):
    """As `same`, for several sets of arguments and one translation. Also compares with a plain call in Python."""
    subjects = [SimpleNamespace(function=function, args=copy.deepcopy(args)) for args in argument_sets]
    fleet = Fleet(subjects, {"call": _call}, keeps_results=True)
    assert not fleet.left_out
    for i, args in enumerate(argument_sets):
        fleet.check(i, "call")
        assert _plain(fleet.result(i)) == _plain(function(*copy.deepcopy(args)))


def _plain(value):
    """A value with its classes spelled out, and its floats rounded."""
    if isinstance(value, float | np.floating):
        return type(value), f"{value:.6g}"
    if isinstance(value, np.ndarray):
        return value.dtype, _plain(value.tolist())
    if isinstance(value, dict):
        return type(value), [_plain(pair) for pair in value.items()]
    if isinstance(value, list | tuple | deque):
        return type(value), [_plain(item) for item in value]
    if isinstance(value, int | np.generic | str | set | frozenset | enum.Enum | None):
        return type(value), value
    names = getattr(value, "__slots__", None) or sorted(vars(value))
    return type(value), [_plain(getattr(value, name)) for name in names]


class Player:
    """An environment, and its coming actions."""

    def __init__(self, env, seed, steps):
        self.env = env
        env.reset(seed=seed)
        env.action_space.seed(seed)
        self.actions = [env.action_space.sample() for _ in range(steps)]
        self.n_steps = 0


def _step(player):
    player.n_steps += 1
    return player.env.step(player.actions[player.n_steps - 1])


def _reset(player):
    return player.env.reset()


def play(make, steps=60, seed=0, choose=None):
    """Check an environment against Python, and return its fleet.

    Actions are random, unless `choose` gives them for the environment and what it has last returned.
    """
    player = Player(make(), seed, steps)
    fleet = Fleet([player], {"step": _step, "reset": _reset}, keeps_results=True)
    fleet.check(0, "reset")
    for step in range(steps):
        if choose:
            player.actions[step] = choose(player.env, fleet.result(0))
            fleet.push([0])
        fleet.check(0, "step")
        _, _, terminated, truncated, _ = fleet.result(0)
        if terminated or truncated:
            fleet.check(0, "reset")
    return fleet
