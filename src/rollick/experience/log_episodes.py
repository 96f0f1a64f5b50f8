"""Reading rollouts, and Minari's data sets, as logged rows."""

import bisect
import dataclasses
import itertools
import os
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollick import checks
from rollick.errors import ConfigError, missing_extra, suggest
from rollick.experience.log_arrays import RowName, rows_from_arrays
from rollick.experience.logged_rows import LoggedRows, concatenated, each_array, selected
from rollick.experience.rollout import Rollout, breaks
from rollick.experience.table import Table
from rollick.experience.views import Reader, View
from rollick.kernels.records import CLOSED
from rollick.spaces.spec import CENTRAL_STATE, MASK_KEY, Spec, has_mask
from rollick.spaces.tree import Array


def closed_rows(table: Table) -> Array:
    """The numbers of a table's own rows that have a reward and a next observation, stream by stream."""
    rows = table.rows()
    closed: Array = rows[table["_state"][rows] == CLOSED]
    return closed


def rows_from_table(table: Table, rows: Array) -> LoggedRows:
    """A copy of some closed rows of a table, at least one. Actions are as the environment was given them."""
    layout = table.layout
    terminated = table["terminated"][rows]
    truncated = table["truncated"][rows]
    is_last = breaks(rows, table["t"]) | terminated | truncated
    readers = {name: Reader(View(name), layout) for name in ("obs", "mask", CENTRAL_STATE) if name in layout.columns}
    observed = {name: reader.read(table, rows)[0] for name, reader in readers.items()}
    finals = {name: reader.read(table, rows[is_last], ahead=1)[0] for name, reader in readers.items()}
    action = layout.spec.action.tree.nest(layout.spec.action.clip([leaf[rows] for leaf in table.leaves("action")]))
    reward = table["reward"][rows]
    return LoggedRows(observed, action, reward, terminated, truncated, table["t"][rows], is_last, finals)


def rows_from_rollouts(rollouts: Sequence[Rollout], agents: Sequence[Hashable] | None) -> tuple[LoggedRows, Spec]:
    """The rows of some agents, stream by stream, and their spaces. Rollouts that follow each other join up."""
    spec = None
    by_stream: dict[tuple[int, int], list[tuple[Table, Array]]] = {}
    for rollout in rollouts:
        groups = rollout.agent_groups
        rows_by_table = [closed_rows(table) for table in rollout.tables]
        for env, agent in itertools.product(range(groups.n_envs), _chosen_agents(rollout, agents)):
            group, stream = groups.stream(env, agent)
            table = rollout.tables[group]
            spec = spec or table.layout.spec
            who = f"The agent {groups.agents[agent]!r}" if groups.is_game else "A rollout"
            spec.require(
                table.layout.spec, who, "A Dataset holds one kind of row. In a game, choose with agents=[...]."
            )
            first, stop = np.searchsorted(
                rows_by_table[group], [stream * table.capacity, (stream + 1) * table.capacity]
            )
            if stop > first:
                by_stream.setdefault((env, agent), []).append((table, rows_by_table[group][first:stop]))
    trajectories = list(itertools.chain.from_iterable(by_stream.values()))
    if spec is None or not trajectories:
        raise ConfigError("The data has no rows.")

    logged = concatenated([rows_from_table(table, rows) for table, rows in trajectories])
    key, position = (
        np.concatenate([table[name][rows] for table, rows in trajectories]) for name in ("_key", "_position")
    )
    goes_on = np.append((np.diff(key) == 0) & (np.diff(position) == 1) & (np.diff(logged.t) == 1), False)
    finals = selected(logged.finals, ~goes_on[logged.is_last])
    return dataclasses.replace(logged, is_last=logged.is_last & ~goes_on, finals=finals), spec


def _chosen_agents(rollout: Rollout, agents: Sequence[Hashable] | None) -> list[int]:
    """The numbers of the agents whose rows are wanted."""
    known = rollout.agent_groups.agents
    if agents is None:
        if len(rollout.players) > 1:
            raise ConfigError(f"The rollout has several players. Say whose rows to take, with agents= some of {known}.")
        return list(range(len(known)))
    if not isinstance(agents, list | tuple) or not agents:
        raise checks.refuse("agents", agents, "a list of the names of agents")
    for agent in agents:
        if agent not in known:
            hint = suggest(agent, map(str, known)) if rollout.agent_groups.is_game else "Only a game has agents."
            raise ConfigError(f"agents names {agent!r}, which the rollout doesn't have. {hint}")
    return [number for number, agent in enumerate(known) if agent in agents]


class MinariRows(NamedTuple):
    """The rows of a Minari data set, with their spaces, and what names a row by its episode and step."""

    rows: LoggedRows
    spec: Spec
    row_name: RowName


def rows_from_minari(source: Any) -> MinariRows:
    """All episodes of a `MinariDataset`, or of the local one with this id or folder."""
    dataset = _open_minari(source)
    episodes = [episode for episode in dataset.iterate_episodes() if len(episode)]
    if not episodes:
        raise ConfigError("The data has no rows.")
    firsts = [0, *itertools.accumulate(map(len, episodes))]

    def row_name(row: int) -> str:
        index = bisect.bisect_right(firsts, row) - 1
        return f"row {row} (step {row - firsts[index]} of episode {episodes[index].id})"

    has_masks = all(MASK_KEY in (episode.infos or {}) for episode in episodes)
    columns = each_array(lambda *arrays: np.concatenate(arrays), *(_columns_of(each, has_masks) for each in episodes))
    spec = Spec(dataset.observation_space, dataset.action_space, has_masks or has_mask(dataset.observation_space))
    return MinariRows(rows_from_arrays(columns, row_name), spec, row_name)


def _open_minari(source: Any) -> Any:
    try:
        import minari
    except ImportError:
        raise missing_extra("Dataset.from_minari", "minari") from None
    if isinstance(source, minari.MinariDataset):
        return source
    if not isinstance(source, str | os.PathLike):
        raise checks.refuse("dataset", source, "the id or the folder of a local Minari data set, or a MinariDataset")
    for folder in (Path(source, "data"), Path(source)):
        if (folder / "metadata.json").is_file():
            return minari.MinariDataset(folder)
    try:
        return minari.load_dataset(os.fspath(source), download=False)
    except FileNotFoundError:
        raise ConfigError(
            f"There is no local Minari data set {os.fspath(source)!r}, and Rollick downloads none. See which there are "
            "with `minari list local`, or fetch it with `minari download`."
        ) from None


def _columns_of(episode: Any, has_masks: bool) -> dict[str, Any]:
    """One of Minari's episodes as arguments of `Dataset.from_arrays`. It has one observation more than actions."""
    masks = episode.infos[MASK_KEY] if has_masks else None
    return {
        "obs": selected(episode.observations, slice(-1)),
        "action": episode.actions,
        "reward": episode.rewards,
        "terminated": episode.terminations,
        "truncated": episode.truncations,
        "next_obs": selected(episode.observations, slice(1, None)),
        "mask": selected(masks, slice(-1)),
        "next_mask": selected(masks, slice(1, None)),
        "episode": np.full(len(episode), episode.id),
    }
