"""The Ray actor that computes advantages for pieces of trajectories."""

import dataclasses

import numpy as np
import pytest

from rollick import ConfigError
from rollick.experience.pieces import Piece, piece_advantages
from rollick.integrations.ray_advantages import AdvantageActor

NO = [False, False]
F0 = Piece("a", 0, reward=[1, 2], value=[2, 4], terminated=NO, truncated=NO)
F1 = Piece("a", 2, reward=[3, 4], value=[6, 8], terminated=NO, truncated=NO)
changed = dataclasses.replace


@pytest.fixture(scope="module")
def actor(local_ray):
    return AdvantageActor.remote()


@pytest.fixture
def call(local_ray, actor):
    """Empties the Ray actor, and gives a function that calls one of its methods and waits for the result."""
    local_ray.get(actor.reset.remote())
    return lambda name, *arguments: local_ray.get(getattr(actor, name).remote(*arguments), timeout=120)


def test_a_later_piece_takes_the_place_of_a_bootstrap(call):
    call("add", F0)
    assert call("missing") == {("a", 0): [1]}
    with pytest.raises(ConfigError, match=r"Step 1 of stream 'a' .* no finite bootstrap"):
        call("compute")
    call("bootstrap", "a", 1, 6)
    assert call("compute", 0.5, 0.5) == 2
    assert [part.tolist() for part in call("targets", "a", 0)] == [[1.25, 1.0], [3.25, 5.0]]

    call("add", [F1])
    assert call("missing") == {("a", 2): [3]}
    with pytest.raises(ConfigError, match="step 2 of stream 'a' has no targets yet"):
        call("targets", "a", 2)
    call("bootstrap", "a", 3, np.float32(16))
    assert call("missing") == {}
    assert call("compute", 0.5, 0.5) == 4
    assert [call("targets", "a", start)[0].tolist() for start in (0, 2)] == [[1.375, 1.5], [2, 4]]

    call("reset")
    with pytest.raises(ConfigError, match="No piece starts at step 0 of stream 'a'"):
        call("targets", "a", 0)
    call("add", F0)
    assert call("missing") == {("a", 0): [1]}


def test_a_truncation_within_a_piece_needs_its_own_bootstrap(call):
    call("add", changed(F1, truncated=[True, False], next_value=16))
    assert call("missing") == {("a", 2): [2]}
    call("bootstrap", "a", 2, 10)
    call("compute", 0.5, 0.5)
    assert call("targets", "a", 2)[0].tolist() == [2, 4]


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("add", [[F0, F1]], "Step 2 of stream 'a' is given twice: .* duplicate"),
        ("add", [changed(F0, start=1)], "Step 2 of stream 'a' is given twice: .* overlap"),
        ("add", [[F0, changed(F0, start=3)]], "Step 3 of stream 'a' is given twice: .* overlap"),
        ("add", [[F0, changed(F1, stream="b", value=[1, np.nan])]], "Step 3 of stream 'b' has a value that is NaN"),
        ("add", [7], "list of rollick.Piece"),
        ("bootstrap", ["a", 3, np.nan], "step 3 of stream 'a', value=nan"),
        ("bootstrap", ["a", 4, 1.0], "No piece holds step 4 of stream 'a'"),
        ("bootstrap", ["a", 1, 1.0], "No piece holds step 1 of stream 'a'"),
        ("targets", ["a", 3], "No piece starts at step 3"),
        ("targets", [["a"], 2], "hashable"),
    ],
)
def test_a_refused_call_changes_nothing(call, name, arguments, message):
    call("add", F1)
    with pytest.raises(ConfigError, match=message):
        call(name, *arguments)
    assert call("missing") == {("a", 2): [3]}


def test_pieces_from_several_producers(local_ray, actor, call):
    rng = np.random.default_rng(0)
    pieces = [
        Piece(
            (env, "agent"), start, terminated=rng.random(8) < 0.1, truncated=rng.random(8) < 0.1,
            **{name: rng.normal(size=8) for name in ("reward", "value", "next_value", "log_ratio")},
        )
        for env in range(3)
        for start in (0, 8, 16, 32, 40)
    ]  # fmt: skip
    rng.shuffle(pieces)

    @local_ray.remote
    def produce(handle, own):
        import ray

        ray.get([handle.add.remote(piece) for piece in own])

    local_ray.get([produce.remote(actor, pieces[i::2]) for i in range(2)], timeout=120)
    expected = piece_advantages(pieces)
    assert call("compute") == expected.mean_trace_length
    for piece, *pair in zip(pieces, expected.advantages, expected.value_targets, strict=True):
        np.testing.assert_array_equal(call("targets", piece.stream, piece.start), pair)
