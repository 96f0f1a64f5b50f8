"""`Dataset`: what a teacher did, for a model's `pretrain`."""

import os
from collections.abc import Hashable, Sequence
from typing import Any, Self

from rollick import checks
from rollick.errors import ConfigError
from rollick.experience.log_arrays import (
    RowName,
    frame_column,
    frame_row_name,
    frame_values,
    plain_row_name,
    rows_from_arrays,
)
from rollick.experience.log_episodes import rows_from_minari, rows_from_rollouts
from rollick.experience.logged_rows import LoggedRows
from rollick.experience.rollout import Rollout
from rollick.spaces.spec import Spec

_BOUNDARIES = ("terminated", "truncated", "next_obs", "episode")


class Dataset:
    """Observations with a teacher's actions, and perhaps rewards, for `model.pretrain`.

    Make one with `from_arrays`, `from_dataframe`, `from_rollout` or `from_minari`. `len` gives its rows. The
    constructor and the attributes are internal.

    Attributes:
        rows: The data.
        row_name: Says where the user finds a row.
        spec: The spaces, if the source of the data knows them.
        knows_episodes: Whether anything in the data says where episodes end.
    """

    def __init__(
        self,
        rows: LoggedRows | None = None,
        row_name: RowName = plain_row_name,
        spec: Spec | None = None,
        knows_episodes: bool = True,
        **others: object,
    ) -> None:
        if not isinstance(rows, LoggedRows) or others:
            raise ConfigError("Make a Dataset with Dataset.from_arrays, from_dataframe, from_rollout or from_minari.")
        self.rows = rows
        self.row_name = row_name
        self.spec = spec
        self.knows_episodes = knows_episodes

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"Dataset(rows={len(self)}, episodes={self.rows.is_last.sum()}, rewards={self.rows.reward is not None})"

    @classmethod
    def from_arrays(
        cls,
        obs: Any,
        action: Any,
        reward: Any = None,
        terminated: Any = None,
        truncated: Any = None,
        *,
        next_obs: Any = None,
        mask: Any = None,
        next_mask: Any = None,
        episode: Any = None,
    ) -> Self:
        """The rows of some arrays or lists, in the order of time. Cloning needs only `obs` and `action`.

        For a Dict or Tuple space, give a dict or tuple of arrays, or a list with a dict or tuple for each row. Arrays
        aren't copied, so leave them unchanged until `pretrain` has returned.

        Args:
            obs: The observation that each action was chosen for.
            action: The teacher's actions, as the environment takes them.
            reward: What followed each action. With rewards, the critic is fitted and a replay buffer is filled.
            terminated: Whether the episode ended with this row, so that nothing follows.
            truncated: Whether the episode was stopped with this row, as by a time limit.
            next_obs: The observation that followed each action. Where it isn't the next row's, a new episode begins.
            mask: The legal options, unless the observation has an "action_mask".
            next_mask: The mask of `next_obs`. It is needed if both that and `mask` are given.
            episode: A label for each row's episode. Where it changes, a new episode begins.
        """
        given = {
            "obs": obs,
            "action": action,
            "reward": reward,
            "terminated": terminated,
            "truncated": truncated,
            "next_obs": next_obs,
            "mask": mask,
            "next_mask": next_mask,
            "episode": episode,
        }
        return cls._of_columns(given, plain_row_name)

    @classmethod
    def from_dataframe(
        cls,
        frame: Any,
        obs: Any,
        action: Any,
        reward: Any = None,
        terminated: Any = None,
        truncated: Any = None,
        *,
        next_obs: Any = None,
        mask: Any = None,
        next_mask: Any = None,
        episode: Any = None,
    ) -> Self:
        """The rows of a pandas DataFrame, in its order. The arguments name the columns for those of `from_arrays`.

        Each is one column's name, whose cells may hold arrays; or a list of names, whose values make a vector; or for
        a Dict or Tuple space, a dict or tuple of those.
        """
        if not hasattr(frame, "columns"):
            raise ConfigError(f"frame must be a DataFrame, not a {type(frame).__name__}. For arrays, use from_arrays.")
        if not len(frame):
            raise ConfigError("The data has no rows.")
        row_name = frame_row_name(frame)
        wanted = {
            "obs": obs,
            "action": action,
            "reward": reward,
            "terminated": terminated,
            "truncated": truncated,
            "next_obs": next_obs,
            "mask": mask,
            "next_mask": next_mask,
        }
        given = {
            name: None if columns is None else frame_values(frame, columns, name, row_name)
            for name, columns in wanted.items()
        }
        given["episode"] = None if episode is None else frame_column(frame, episode, "episode")
        return cls._of_columns(given, row_name)

    @classmethod
    def from_rollout(cls, rollout: Rollout | Sequence[Rollout], *, agents: Sequence[Hashable] | None = None) -> Self:
        """A copy of what `Sampler.collect` returned, with its rewards and masks.

        Args:
            rollout: One rollout, or a list. Those that follow each other in a sampler join up.
            agents: In a game, the agents whose rows to take. It is needed if they have several players or spaces.
        """
        rollouts = [rollout] if isinstance(rollout, Rollout) else rollout
        if not isinstance(rollouts, list | tuple) or not all(isinstance(each, Rollout) for each in rollouts):
            raise checks.refuse("rollout", rollout, "what Sampler.collect returns, or a list of those")
        rows, spec = rows_from_rollouts(rollouts, agents)
        return cls(rows, spec=spec)

    @classmethod
    def from_minari(cls, dataset: str | os.PathLike[str] | Any) -> Self:
        """The episodes of a Minari data set on this machine. Nothing is downloaded. It needs the "minari" extra.

        Args:
            dataset: An id such as "cartpole/expert-v0", a data set's folder, or a `MinariDataset`.
        """
        rows, spec, row_name = rows_from_minari(dataset)
        return cls(rows, row_name, spec)

    @classmethod
    def _of_columns(cls, given: dict[str, Any], row_name: RowName) -> Self:
        knows_episodes = any(given[name] is not None for name in _BOUNDARIES)
        return cls(rows_from_arrays(given, row_name), row_name, knows_episodes=knows_episodes)
