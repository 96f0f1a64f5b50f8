"""Advantages and value targets for pieces of streams."""

import dataclasses
import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import Counter, zeros

from rollick import ConfigError, Reset, Sampler, Steps, gae
from rollick.experience.pieces import Piece, piece_advantages, traces

NO = [False, False]
F0 = Piece("a", 0, reward=[1, 2], value=[2, 4], terminated=NO, truncated=NO, next_value=6)
F1 = Piece("a", 2, reward=[3, 4], value=[6, 8], terminated=NO, truncated=NO, next_value=16)
changed = dataclasses.replace


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(
    ("first", "second", "expected", "trace_length"),
    [
        (F0, F1, [1.375, 1.5], 4),
        (changed(F0, next_value=None), F1, [1.375, 1.5], 4),
        (changed(F0, next_value=-50), F1, [1.375, 1.5], 4),
        (F0, changed(F1, start=3), [1.25, 1.0], 2),
        (F0, changed(F1, stream="b"), [1.25, 1.0], 2),
        (changed(F0, t=[4, 5]), changed(F1, t=[0, 1]), [1.25, 1.0], 2),
        (changed(F0, t=[4, 5]), changed(F1, t=[6, 7]), [1.375, 1.5], 4),
        (changed(F0, t=[4, 5]), F1, [1.375, 1.5], 4),
        (changed(F0, terminated=[0, 1], next_value=None), F1, [0.5, -2.0], 2),
        (changed(F0, terminated=[0, 1], truncated=[0, 1]), F1, [0.5, -2.0], 2),
        (changed(F0, truncated=[0, 1], next_value=10), F1, [1.75, 3.0], 2),
        (changed(F0, truncated=[0, 1], next_value=[np.nan, 10]), F1, [1.75, 3.0], 2),
    ],
)
def test_known_answers(first, second, expected, trace_length, step):
    targets = piece_advantages([first, second][::step], gamma=0.5, gae_lambda=0.5)
    assert [part.tolist() for part in targets.advantages[::step]] == [expected, [2, 4]]
    assert [part.tolist() for part in targets.value_targets[::step]] == [[expected[0] + 2, expected[1] + 4], [8, 12]]
    assert targets.mean_trace_length == trace_length


def test_lag_by_hand():
    # The errors are 1, 1, 1, 4, and the truncated ratios 1, 0, 0.5, 0.25.
    pieces = [changed(F0, log_ratio=[3, -np.inf]), changed(F1, log_ratio=np.log([0.5, 0.25]))]
    targets = piece_advantages(pieces, gamma=0.5, gae_lambda=0.5)
    np.testing.assert_allclose(targets.advantages, [[1, 1.15625], [1.25, 4]])
    np.testing.assert_allclose(targets.value_targets, [[3, 4], [6.625, 9]])


def as_the_paper_sums(rows, key, gamma, gae_lambda):
    """Equation 1 of Espeholt et al. (2018), with its remark 2, forward from one row."""
    (stream, step), total, product = key, rows[key]["value"], 1.0
    for k in itertools.count():
        row, following = rows[stream, step + k], rows.get((stream, step + k + 1))
        ends = row["terminated"] or row["truncated"] or following is None or following["t"] != row["t"] + 1
        after = 0 if row["terminated"] else row["next_value"] if ends else following["value"]
        ratio = min(1, math.exp(row["log_ratio"]))
        total += gamma**k * product * ratio * (row["reward"] + gamma * after - row["value"])
        product *= gae_lambda * ratio
        if ends:
            return total


@given(st.integers(0, 2**32), st.floats(0, 1), st.floats(0, 1))
def test_any_cutting_and_order_gives_the_papers_sums(seed, gamma, gae_lambda):
    rng, rows, pieces = np.random.default_rng(seed), {}, []
    for stream in (0, "zero", (0, "b")):
        columns = {name: rng.normal(size=40) for name in ("reward", "value", "next_value", "log_ratio")}
        columns |= {name: rng.random(40) < 0.08 for name in ("terminated", "truncated")}
        columns["t"] = np.cumsum(1 + (rng.random(40) < 0.05))
        for first, stop in itertools.pairwise(np.sort(rng.integers(0, 41, 10))):
            if rng.random() < 0.8:
                pieces.append(Piece(stream, first, **{name: column[first:stop] for name, column in columns.items()}))
                rows |= {(stream, i): {name: columns[name][i] for name in columns} for i in range(first, stop)}
    rng.shuffle(pieces)
    targets = piece_advantages(iter(pieces), gamma, gae_lambda)
    for piece, advantage, value_target in zip(pieces, targets.advantages, targets.value_targets, strict=True):
        keys = [(piece.stream, piece.start + i) for i in range(len(piece.reward))]
        np.testing.assert_allclose(value_target, [as_the_paper_sums(rows, k, gamma, gae_lambda) for k in keys])
        on_policy = [rows | {key: rows[key] | {"log_ratio": 0}} for key in keys]
        expected = [as_the_paper_sums(own, k, gamma, gae_lambda) for own, k in zip(on_policy, keys, strict=True)]
        np.testing.assert_allclose(advantage + piece.value, expected)


@given(st.integers(0, 2**32))
def test_traces_without_lag_are_gae(seed):
    rng = np.random.default_rng(seed)
    (reward, value, next_value), (terminated, ends) = rng.normal(size=(3, 50)), rng.random((2, 50)) < 0.1
    advantage, value_target = traces(reward, value, next_value, terminated, ends, np.zeros(50), 0.9, 0.8)
    np.testing.assert_array_equal(advantage, gae(reward, value, next_value, terminated, ends, 0.9, 0.8))
    np.testing.assert_array_equal(value_target, value + advantage)
    with pytest.raises(ValueError, match="one shape"):
        traces(reward, value[1:], next_value, terminated, ends, np.zeros(50), 0.9, 0.8)


def test_a_samplers_trajectories_join_but_not_across_a_reset():
    with Sampler(lambda: Counter(9), n_envs=1, backend="inline", seed=0) as sampler:
        rollouts = [sampler.collect(zeros, Steps(2)), sampler.collect(zeros, Steps(1))]
        bounds = iter([Reset(), Steps(2)])
        rollouts.append(sampler.collect(zeros, lambda _: next(bounds, None)))
    pieces = [
        Piece(
            own.env, own.start, value=np.zeros(len(own)), next_value=own["next_obs"][:, 0],
            **{name: own[name] for name in ("reward", "terminated", "truncated", "t")},
        )
        for (own,) in rollouts
    ]  # fmt: skip
    targets = piece_advantages(pieces, gamma=1, gae_lambda=1)
    assert [part.tolist() for part in targets.advantages] == [[6, 5], [4], [4, 3]]


def test_types_and_empty_pieces():
    single = changed(F1, reward=np.float32([3, 4]), value=torch.tensor([6.0, 8.0]), next_value=torch.tensor(16.0))
    assert piece_advantages([single]).advantages[0].dtype == np.float32
    assert piece_advantages([single, F0]).advantages[0].dtype == np.float64
    empty = Piece("a", 1, reward=[], value=[], terminated=[], truncated=[], next_value=3)
    targets = piece_advantages([F1, empty, F0], 0.5, 0.5)
    assert [part.tolist() for part in targets.advantages] == [[2, 4], [], [1.375, 1.5]]
    assert piece_advantages([]) == ([], [], 0)


@pytest.mark.parametrize(
    ("pieces", "message"),
    [
        ([F1, F0, F1], "Step 2 of stream 'a' is given twice: the piece of steps 2 to 3 is a duplicate"),
        ([changed(F1, start=1), F0], "Step 1 of stream 'a' is given twice: steps 0 to 1 overlap steps 1 to 2"),
        ([F0, changed(F1, next_value=None)], "Step 3 of stream 'a' .* no finite bootstrap"),
        ([F0, changed(F1, next_value=np.nan)], "Step 3 of stream 'a' .* no finite bootstrap"),
        ([F0, changed(F1, truncated=[1, 0])], "Step 2 of stream 'a' .* no finite bootstrap"),
        ([changed(F0, next_value=None), changed(F1, start=5)], "Step 1 of stream 'a' .* no finite bootstrap"),
        ([changed(F1, reward=[3, np.nan]), F0], "Step 3 of stream 'a' has a reward that is NaN"),
        ([changed(F1, value=[np.inf, 1]), F0], "Step 2 of stream 'a' has a value that is NaN or infinite"),
        ([changed(F1, log_ratio=[0, np.nan]), F0], "Step 3 of stream 'a' has a log_ratio that is NaN"),
        ([changed(F1, t=[0, np.nan]), F0], "Step 3 of stream 'a' has a t that is NaN"),
        ([changed(F1, terminated=[0, 2]), F0], "Step 3 of stream 'a' has a terminated flag"),
        ([changed(F1, value=np.zeros(3))], r"step 2 of stream 'a': value has shape \(3,\), not \(2,\)"),
        ([changed(F1, reward=np.zeros((2, 1)))], r"step 2 of stream 'a': reward has shape \(2, 1\)"),
        ([changed(F1, next_value=[1])], r"next_value has shape \(1,\), not \(2,\) or \(\)"),
        ([changed(F1, value=np.array(["6", "8"]))], "step 2 of stream 'a': value"),
        ([changed(F1, truncated=None)], "step 2 of stream 'a': truncated"),
        ([changed(F1, start=-1)], "stream 'a', start=-1"),
        ([changed(F1, start=2**70)], r"stream 'a', start=\d+ is not valid: it must be below"),
        ([changed(F1, start=np.uint64(2**63))], r"stream 'a', start=\d+ is not valid: it must be below"),
        ([changed(F1, start=1.5)], "stream 'a', start=1.5"),
        ([changed(F1, stream=[1])], "hashable"),
        ([{"reward": [1]}], "list of rollick.Piece"),
        (F0, "list of rollick.Piece"),
    ],
)
def test_faults_are_named(pieces, message):
    with pytest.raises(ConfigError, match=message):
        piece_advantages(pieces)


@pytest.mark.parametrize("name", ["gamma", "gae_lambda"])
def test_rates_are_checked(name):
    with pytest.raises(ConfigError, match=name):
        piece_advantages([F0], **{name: 1.5})
