"""Finding a model's own rows in a rollout, and checking those that a user could have written to."""

from collections.abc import Mapping

from rollick.errors import ConfigError
from rollick.experience.rollout import Rollout
from rollick.experience.table import Table
from rollick.experience.views import View
from rollick.kernels.records import SOUND, first_unsound
from rollick.learning.updates import NewRows
from rollick.networks.policy import Policy
from rollick.sampling.actor_set import shared_spec
from rollick.sampling.bounds import Bound
from rollick.sampling.policy_actor import PolicyActor


def player_of(policy: Policy, rollout: Rollout) -> int:
    """The number of the player whose rows `policy` learns from. Where one actor played every agent, it is that one."""
    agent_groups = rollout.agent_groups
    if len(rollout.players) == 1:
        if len(rollout.tables) > 1:
            shared_spec(agent_groups, range(len(agent_groups.agents)))  # this says which spaces differ
        return 0
    for number, player in enumerate(rollout.players):
        if isinstance(player.actor, PolicyActor) and player.actor.action_head is policy.action_head:
            return number
    raise ConfigError("The rollout has several players, and this model's policy is none of them.")


def new_rows(rollout: Rollout, player: int, bound: Bound | None) -> NewRows:
    """One player's part of a rollout. `bound` is the one that the training loop collected with, if it did."""
    _, group, streams = rollout.players[player]
    agent_groups = rollout.agent_groups
    episodes = 0
    for ending in rollout.endings:
        if ending.moves is not None:
            episodes += 1
    player_in_game = player if agent_groups.is_game else None
    seen = None if rollout.seen is None else rollout.seen[group]
    table = rollout.tables[group]
    return NewRows(table, streams, player_in_game, rollout.steps, episodes, agent_groups.n_envs, bound, seen)


def check_edits(table: Table, views: Mapping[str, View]) -> None:
    """Refuse edits to a table's rows that kernels couldn't take, or that the policy's `views` make inconsistent."""
    rows = table.rows()
    for column, rules in (("obs", table.layout.checks), ("action", table.layout.action_checks)):
        unsound = first_unsound(table.records, rows, rules)
        if unsound != SOUND:
            row = int(rows[unsound])
            stream, place = divmod(row, table.capacity)
            raise ConfigError(
                f"The rollout was edited, and in row {place - table.history} of trajectory {stream}, "
                f"{table.layout.fault(table.records, row, column)}."
            )

    reward_views = [name for name, view in views.items() if view.root == "reward" and view.for_acting]
    if reward_views:
        continued = rows[table["t"][rows + 1] == table["t"][rows] + 1]
        returns = table["_return"]
        if (returns[continued] + table["reward"][continued] != returns[continued + 1]).any():
            raise ConfigError(
                f"The rollout's rewards were edited, but the policy reads them through the view {reward_views[0]!r}, "
                "and acted on the original ones. Shape rewards in a wrapper of the environment."
            )
