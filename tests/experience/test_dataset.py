"""Data sets: reading them, checking them against spaces, and the table that they become."""

import gymnasium
import minari
import numpy as np
import pandas
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from pettingzoo.classic import tictactoe_v3
from toys import Counter, zeros
from worlds import HYBRID, NESTED, Strict

from rollick import ConfigError, Dataset, ReplayBuffer, Sampler, Steps, View
from rollick.experience.layout import Layout
from rollick.experience.log_table import has_past, table_of
from rollick.learning.dataset_source import held_out_rows
from rollick.learning.replay_start import ReplayStart
from rollick.spaces.spec import Spec

LINE = Spec(spaces.Box(-100, 100, (1,)), spaces.Discrete(3))
PLANE = Spec(spaces.Dict(place=spaces.Box(-9, 9, (2,)), cell=spaces.Discrete(4)), spaces.Box(-1, 1, (2,)))
COUNTS = np.arange(6.0)


def table_for(data, spec, history=0):
    return table_of(data.rows, Layout(spec), history, data.row_name, fallback=None)


def transitions(data, spec=LINE, n_streams=1, history=0, **options):
    """Each row that a replay buffer can draw, by its observation: the next one, the reward and the discount."""
    buffer = ReplayBuffer(1000, gamma=0.5, seed=0, **options)
    ReplayStart(history).add(buffer, table_for(data, spec, history), n_streams)
    batch = buffer.sample(2000)
    columns = [batch["obs"][:, 0], batch["next_obs"][:, 0], batch["reward"], batch["discount"]]
    found = {obs: tuple(rest) for obs, *rest in zip(*(column.tolist() for column in columns), strict=True)}
    assert len(found) == len(buffer)
    return found


@pytest.mark.parametrize("n_streams", [1, 2, 4, 9])
def test_a_row_whose_next_observation_is_unknown_is_no_transition(n_streams):
    flags = {"terminated": [0, 1, 0, 0, 0, 0], "truncated": [0, 0, 0, 1, 0, 0]}
    data = Dataset.from_arrays(obs=COUNTS, action=[0] * 6, reward=10 + COUNTS, **flags)
    found = transitions(data, n_streams=n_streams)
    assert found == {0: (1, 10, 0.5), 1: (1, 11, 0), 2: (3, 12, 0.5), 4: (5, 14, 0.5)}


def test_next_observations_show_where_episodes_break_off():
    data = Dataset.from_arrays(COUNTS.astype(np.float32), [0] * 6, np.ones(6), next_obs=[1, 2, 50, 4, 5, 60])
    assert repr(data) == "Dataset(rows=6, episodes=2, rewards=True)"
    assert transitions(data, n_steps=2) == {
        0: (2, 1.5, 0.25),
        1: (50, 1.5, 0.25),
        2: (50, 1, 0.5),
        3: (5, 1.5, 0.25),
        4: (60, 1.5, 0.25),
        5: (60, 1, 0.5),
    }


@pytest.mark.parametrize("n_streams", [1, 3])
def test_views_in_replay_stop_at_an_episodes_start_however_rows_are_shared_out(n_streams):
    data = Dataset.from_arrays(COUNTS, [0] * 6, np.ones(6), terminated=[0, 0, 1, 0, 0, 1])
    buffer = ReplayBuffer(100, views={"frames": View("obs", "-2:0")}, seed=0)
    ReplayStart(2).add(buffer, table_for(data, LINE, history=2), n_streams)
    found = {tuple(frames) for frames in buffer.sample(500)["frames"][..., 0].tolist()}
    assert found == {(0, 0, 0), (0, 0, 1), (0, 1, 2), (3, 3, 3), (3, 3, 4), (3, 4, 5)}


def test_nested_rows_and_nested_columns_are_the_same_data():
    rows = [{"place": (0.5, number), "cell": number} for number in range(3)]
    by_row = table_for(Dataset.from_arrays(rows, [[0, 1], [1, 0], [0.5, 0]]), PLANE)
    columns = {"cell": np.arange(3), "place": [[0.5, 0], [0.5, 1], [0.5, 2]]}
    by_column = table_for(Dataset.from_arrays(columns, np.float32([[0, 1], [1, 0], [0.5, 0]])), PLANE)
    np.testing.assert_array_equal(by_row.records, by_column.records)
    np.testing.assert_array_equal(by_row.leaves("obs")[0][:3], columns["place"])


def plane(**changes):
    columns = {"place": np.zeros((3, 2)), "cell": [0, 1, 2], "action": np.zeros((3, 2))} | changes
    obs = {key: columns.pop(key) for key in ("place", "cell", "speed") if columns.get(key) is not None}
    columns.pop("cell", None)
    return Dataset.from_arrays(obs, **columns)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"place": [[0, 0], [0, 0], [0, np.nan]]}, r"row 2 of the data, obs\['place'\] holds nan at \[1\]"),
        ({"place": [[0, 0], [1e60, 0], [0, 0]]}, r"row 1 of the data, obs\['place'\] holds 1e\+60"),
        ({"place": [[0, 0], [0], [0, 0]]}, r"row 1 of the data, obs\['place'\] has shape \(1,\)"),
        ({"place": np.zeros((3, 5))}, r"row 0 of the data, obs\['place'\] has shape \(5,\)"),
        ({"cell": [0, 4, 0]}, r"row 1 of the data, obs\['cell'\] holds 4, which is outside Discrete\(4\)"),
        ({"cell": [0, 1, 1.5]}, r"row 2 of the data, obs\['cell'\] holds 1.5"),
        ({"cell": [0, "left", 1]}, r"row 1 of the data, obs\['cell'\] is not an array of numbers"),
        ({"cell": None}, r"no array for obs\['cell'\]"),
        ({"speed": [1, 2, 3]}, r"has obs\['speed'\], which the model's space lacks"),
        ({"action": [[0, 0], [0, 1.5], [0, 0]]}, r"row 1 of the data, action holds 1.5 at \[1\], which is outside Box"),
        ({"action": np.zeros((2, 2))}, r"obs\['place'\] has 3 rows, but action has 2"),
        ({"reward": [0, np.inf, 0]}, "row 1 of the data, reward holds inf"),
        ({"reward": np.ma.masked_equal([0, -999, 0], -999)}, "row 1 of the data, reward holds --, which is a missing"),
        ({"reward": np.zeros((3, 2))}, "reward must be one number for each row"),
        ({"terminated": [0, 0, 2]}, "row 2 of the data, terminated holds 2, which is neither 0 nor 1"),
        ({"episode": ["a", "b", "a"]}, "row 2 of the data, episode a comes back"),
        ({"next_obs": np.zeros((3, 2))}, "must be alike"),
        ({"next_obs": {"place": np.zeros((3, 2)), "cell": [1, 2, 7]}}, r"row 2 .* next_obs\['cell'\] holds 7"),
        ({"mask": np.ones((3, 2))}, "the model's environment has none"),
        ({"next_mask": np.ones((3, 2))}, "only with both mask and next_obs"),
    ],
)
def test_bad_data_is_named_by_row_and_key(changes, message):
    with pytest.raises(ConfigError, match=message):
        table_for(plane(**changes), PLANE)


def test_an_action_that_its_mask_rules_out_is_named():
    masks = np.int8([[1, 1, 0], [0, 1, 1], [1, 0, 1]])
    with pytest.raises(ConfigError, match="row 2 of the data, action holds 1, which is illegal"):
        table_for(
            Dataset.from_arrays([0, 1, 2], [0, 1, 1], mask=masks), Spec(LINE.observation_space, LINE.action_space, True)
        )
    space = spaces.Dict(observation=spaces.Discrete(3), action_mask=spaces.MultiBinary(3))
    data = Dataset.from_arrays({"observation": [0, 1, 2], "action_mask": masks}, [5, 5, 7])
    with pytest.raises(ConfigError, match="row 1 of the data, action holds 5, which is illegal"):
        table_for(data, Spec(space, spaces.Discrete(3, start=5), masked=True))


def test_empty_data_and_the_bare_constructor_are_refused():
    with pytest.raises(ConfigError, match="no rows"):
        Dataset.from_arrays([], [])
    with pytest.raises(ConfigError, match="from_arrays"):
        Dataset(obs=[1], action=[1])


def test_a_dataframes_columns_make_vectors_and_dicts():
    frame = pandas.DataFrame(
        {"x": [1, 2, 3], "y": [4.0, 5, 6], "cell": [3, 2, 1], "push": [[0, 1], [1, 0], [1, 1]], "run": list("aab")},
        index=[10, 20, 30],
    )
    obs = {"place": ["x", "y"], "cell": "cell"}
    table = table_for(Dataset.from_dataframe(frame, obs=obs, action="push", episode="run"), PLANE)
    assert [leaf[:3].tolist() for leaf in table.leaves("obs")] == [[[1, 4], [2, 5], [3, 6]], [3, 2, 1]]
    assert table["action"][:3].tolist() == [[0, 1], [1, 0], [1, 1]]
    assert table["t"][:3].tolist() == [0, 1, 0]

    with pytest.raises(ConfigError, match=r"column 'pusj', which the DataFrame lacks\. Did you mean 'push'"):
        Dataset.from_dataframe(frame, obs=obs, action="pusj")
    for missing, dtype in ((np.nan, float), (pandas.NA, "Int64"), (None, object)):
        frame["y"] = pandas.Series([4, missing, 6], index=frame.index, dtype=dtype)
        with pytest.raises(ConfigError, match=r"row 1 \(index 20\) of the data, obs\['place'\] \(column 'y'\)"):
            Dataset.from_dataframe(frame, obs=obs, action="push")


def test_rollouts_join_up_and_one_that_begins_amid_an_episode_lacks_its_past():
    with Sampler(lambda: Counter(5), 2, backend="inline", seed=0) as sampler:
        first, second = (sampler.collect(zeros, Steps(3)) for _ in range(2))
    both = Dataset.from_rollout([first, second]).rows
    assert both.t.tolist() == [0, 1, 2, 3, 4, 0] * 2
    assert both.is_last.tolist() == [False, False, False, False, True, True] * 2
    assert both.finals["obs"][:, 0].tolist() == [5, 1, 5, 1]
    assert has_past(both, history=1).all()
    assert has_past(Dataset.from_rollout(second).rows, history=1).tolist() == [False, True, True] * 2


def test_a_rollouts_nested_rows_and_masks_come_back_from_the_table():
    with Sampler(lambda: Strict(masks="info"), 1, backend="inline", seed=0) as sampler:
        rollout = sampler.collect("random", Steps(40))
    table = table_for(Dataset.from_rollout(rollout), Spec(NESTED, HYBRID, masked=True))
    source = rollout.tables[0]
    for name in ("obs", "action", "mask", "reward", "terminated", "truncated", "t"):
        for found, expected in zip(table.leaves(name), source.leaves(name), strict=True):
            np.testing.assert_array_equal(found[:40], expected[source.rows()])


def test_a_game_of_several_players_needs_to_be_told_whose_rows():
    def first_legal(batch):
        return batch["mask"].argmax(1)

    with Sampler(tictactoe_v3.env, 1, backend="inline", seed=0) as sampler:
        rollout = sampler.collect({"player_1": first_legal, "player_2": "random"}, Steps(30))
    with pytest.raises(ConfigError, match="several players"):
        Dataset.from_rollout(rollout)
    rows = Dataset.from_rollout(rollout, agents=["player_1"]).rows
    assert len(rows) == len(rollout[0])
    np.testing.assert_array_equal(rows.action, rows.observed["mask"].argmax(1))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_local_minari_data_set_by_id_folder_or_object(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def episode(observations, actions, terminates):
        ends = [False] * (len(actions) - 1) + [True]
        never = [False] * len(actions)
        return EpisodeBuffer(
            observations=np.float32(observations)[:, None],
            actions=np.array(actions),
            rewards=[1.0] * len(actions),
            terminations=ends if terminates else never,
            truncations=never if terminates else ends,
            infos={},
        )

    episodes = [episode([0, 1, 2], [0, 1], terminates=True), episode([5, 6, 7], [1, 2], terminates=False)]
    made = minari.create_dataset_from_buffers(
        "line/rule-v0", episodes, observation_space=LINE.observation_space, action_space=LINE.action_space
    )
    for source in ("line/rule-v0", tmp_path / "line/rule-v0", made):
        data = Dataset.from_minari(source)
        assert data.spec == LINE
        assert transitions(data) == {0: (1, 1, 0.5), 1: (2, 1, 0), 5: (6, 1, 0.5), 6: (7, 1, 0.5)}
    with pytest.raises(ConfigError, match=r"row 3 \(step 1 of episode 1\) of the data, action holds 2"):
        table_for(data, Spec(LINE.observation_space, gymnasium.spaces.Discrete(2)))
    with pytest.raises(ConfigError, match="no local Minari data set 'line/other-v0'"):
        Dataset.from_minari("line/other-v0")


def test_whole_episodes_are_held_out_and_a_row_is_always_left():
    shuffler = np.random.default_rng(0)
    held_out = held_out_rows(np.arange(1000) % 10 == 9, 0.2, shuffler).reshape(100, 10)
    assert (held_out.all(1) == held_out.any(1)).all()
    assert held_out.sum() == 200
    assert held_out_rows(np.arange(1000) == 999, 0.1, shuffler).sum() == 100
    assert not held_out_rows(np.arange(1000) == 999, 0, shuffler).any()
    assert not held_out_rows(np.ones(1, bool), 0.9, shuffler).any()
