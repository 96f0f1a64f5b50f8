"""Playing whole episodes, to see how good an agent is."""

import contextlib
import warnings
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import optree

from rollick import checks
from rollick.envs.player_map import ONE_PLAYER, PlayerMap
from rollick.evaluation.endless import EndlessWatch
from rollick.evaluation.intervals import margin_of_mean
from rollick.evaluation.patching import always_reset_with
from rollick.evaluation.sharing import apart_from_training
from rollick.experience.rollout import Ending, Rollout
from rollick.sampling.actor_set import map_players
from rollick.sampling.actors import Actor, as_actor
from rollick.sampling.sampler import Sampler
from rollick.sampling.worker import Job
from rollick.selfplay.opponents import opened
from rollick.selfplay.teams import team_name, teams_in
from rollick.spaces.tree import Array

_STEPS_AT_ONCE = 256  # rows are of no use here, so they are dropped this often

InfoKeys = Sequence[str] | Mapping[str, Any]
"""Keys of `info`, or a dict with each key's value for the steps that lack it."""


@dataclass(frozen=True)
class Evaluation:
    """The episodes that `evaluate` played.

    Attributes:
        returns: Each episode's return. In a game, this is the mean over all agents, so for opponents read `teams`.
        lengths: Each episode's length. In a game, this counts the environment's steps, and not one agent's.
        info: For each of the `info_keys`, its value at each episode's last step, `[episodes, ...]`. In a game, this is
            the mean over the agents.
        teams: In a game, the returns and lengths for each team, by its name. A team is the agents that have the same
            player and spaces. "adversary" stands for all "adversary_N", and other names are joined with "+".
        agents: In a game, the same for each agent. In an episode that it never joined, its return is 0.
    """

    returns: Array
    lengths: Array
    info: Mapping[str, Any] = field(default_factory=dict)
    teams: Mapping[str, "Evaluation"] = field(default_factory=dict)
    agents: Mapping[Hashable, "Evaluation"] = field(default_factory=dict)

    @property
    def mean(self) -> float:
        """The mean of the returns. It warns if that averages teams whose returns differ."""
        if any(not np.allclose(team.returns, self.returns) for team in self.teams.values()):
            warnings.warn(
                f"This mean is over the agents of all the teams {list(self.teams)}, whose returns differ. Read "
                "teams[name].mean, or returns.mean() if they cooperate.",
                stacklevel=2,
            )
        return float(self.returns.mean())

    @property
    def std(self) -> float:
        """The standard deviation of the returns."""
        return float(self.returns.std())

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of `mean`, by Student's t. It is about this agent, and not about training another one."""
        mean = self.mean
        margin = margin_of_mean(self.returns)
        return mean - margin, mean + margin

    def __repr__(self) -> str:
        if len(self.teams) > 1:
            teams = [f"{name}: mean={team.mean:.6g}, std={team.std:.4g}" for name, team in self.teams.items()]
            return f"Evaluation({'; '.join(teams)}; episodes={len(self.returns)})"
        text = f"mean={self.mean:.6g}, std={self.std:.4g}, episodes={len(self.returns)}"
        if len(self.returns) > 1:
            low, high = self.interval
            text += f", interval=({low:.6g}, {high:.6g})"
        return f"Evaluation({text})"


def team_of(player: object, players: Mapping[Hashable, object], result: Evaluation) -> Evaluation:
    """The part of the `result` of these `players` that is about the agents of one of them."""
    members = [agent for agent, other in players.items() if other is player]
    return result.teams[team_name(members, list(result.agents))]


def info_means(result: Evaluation) -> dict[str, float]:
    """For each key of `info` that holds one number, its mean over the episodes."""
    return {
        key: float(values.mean())
        for key, values in result.info.items()
        if isinstance(values, np.ndarray) and values.ndim == 1
    }


def evaluate(
    model: Any,
    env: Any,
    n_episodes: int = 20,
    seed: int | None = None,
    *,
    deterministic: bool = True,
    n_envs: int | None = None,
    fallback_action: Any = None,
    info_keys: InfoKeys | None = None,
    reset_options: Mapping[str, Any] | None = None,
) -> Evaluation:
    """Play `n_episodes` whole episodes. The model, and any run of it that is under way, stay as they are.

    Each environment owes an equal share of the episodes, so that short ones aren't favoured. It warns if no episode
    has ended for 100,000 steps or five minutes.

    Args:
        model: A model, its policy, or a function from a batch to its actions, or "random". For a game, it may be a dict
            with one of those or a saved agent's path for each agent.
        env: Anything that a `Sampler` takes.
        n_episodes: How many episodes to play in all.
        seed: Decides the episodes. None draws one.
        deterministic: Take the most likely action, and explore in no way.
        n_envs: How many environments to make from an id or a factory.
        fallback_action: The action that becomes legal where a mask leaves none. By default the model's.
        info_keys: Keys of `info` whose last values the result is to hold. As a dict, it gives the value for steps that
            lack one. By default the model's.
        reset_options: The `options` of every `reset`, which may choose a level or a starting state.
    """
    n_episodes = checks.whole()("n_episodes", n_episodes)
    deterministic = checks.flag("deterministic", deterministic)
    players = [model]
    if isinstance(model, Mapping):
        model = opened(model)
        players = list(model.values())
    fallback_action = choose_fallback_action(players, fallback_action)
    info_keys = choose_info_keys(players, info_keys)
    with apart_from_training(players, env), contextlib.ExitStack() as stack:
        if reset_options is not None:
            env = stack.enter_context(always_reset_with(checks.mapping("reset_options", reset_options), env, n_envs))
        with Sampler(
            env, n_envs, backend="inline", seed=seed, fallback_action=fallback_action, info_keys=info_keys
        ) as sampler:
            return evaluate_in(sampler, model, n_episodes, deterministic)


def evaluate_in(
    sampler: Sampler,
    model: Any,
    n_episodes: int,
    deterministic: bool,
    each_step: Callable[[Rollout], bool] | None = None,
) -> Evaluation:
    """The work of `evaluate`, in a sampler that has been made for it. `each_step` is called after every step."""
    players = [model]
    player_map = ONE_PLAYER
    if isinstance(model, Mapping):
        players, player_map = map_players(sampler.agent_groups, model)
    actors = [as_actor(player, deterministic) for player in players]
    episodes = play_episodes(sampler, actors, n_episodes, player_map, each_step)
    lengths = np.array([endings[-1].moves for endings in episodes], np.int64)
    infos = [_last_info(endings) for endings in episodes]
    info: Any = optree.tree_map(lambda *values: np.array(values), *infos)

    def returns_of(agents: Collection[Hashable]) -> Array:
        return np.array([mean_return(endings, agents) for endings in episodes])

    agents = sampler.agent_groups.agents
    if not sampler.agent_groups.is_game:
        return Evaluation(returns_of(agents), lengths, info)
    teams = teams_in(sampler.agent_groups, player_map)
    return Evaluation(
        returns_of(agents),
        lengths,
        info,
        teams={name: Evaluation(returns_of(members), lengths) for name, members in teams.items()},
        agents={agent: Evaluation(returns_of([agent]), lengths) for agent in agents},
    )


def mean_return(endings: list[Ending], agents: Collection[Hashable]) -> float:
    """The mean return of those of the `agents` that took part in an episode, or 0 if none did."""
    returns = [ending.reward for ending in endings if ending.agent in agents]
    return float(np.mean(returns)) if returns else 0.0


def _last_info(endings: list[Ending]) -> Any:
    """The `info` that an episode ended with, as arrays. In a game, it is the mean over the agents."""
    infos = [
        optree.tree_map(np.asarray, ending.info, is_leaf=lambda value: isinstance(value, list))  # type: ignore[arg-type]
        for ending in endings
    ]
    if len(infos) == 1:
        return infos[0]
    return optree.tree_map(lambda *values: np.mean(values, axis=0), *infos)


def choose_info_keys(players: Sequence[object], given: InfoKeys | None = None) -> InfoKeys:
    """The `info_keys` that are given, or else those of the first player who has any."""
    if given is not None:
        return given
    for player in players:
        keys: InfoKeys = getattr(player, "info_keys", ())
        if keys:
            return keys
    return ()


def choose_fallback_action(players: Sequence[object], given: Any = None) -> Any:
    """The `fallback_action` that is given, or else that of the first player who has one, or else None."""
    if given is not None:
        return given
    for player in players:
        action = getattr(player, "fallback_action", None)
        if action is not None:
            return action
    return None


def equal_shares(total: int, n_shares: int) -> list[int]:
    """`total` split into whole numbers that differ by one at most, with the larger ones first."""
    return [(total + index) // n_shares for index in reversed(range(n_shares))]


def play_episodes(
    sampler: Sampler,
    actors: Sequence[Actor],
    n_episodes: int,
    player_map: PlayerMap = ONE_PLAYER,
    each_step: Callable[[Rollout], bool] | None = None,
) -> list[list[Ending]]:
    """Play an equal share of `n_episodes` in each environment, and return each episode as its agents' endings.

    The episodes are in the order of their environments. The last ending of each has the episode's length in `moves`.
    """
    shares = equal_shares(n_episodes, sampler.n_envs)
    finished: list[list[list[Ending]]] = [[] for _ in shares]  # each environment's episodes
    running: list[list[Ending]] = [[] for _ in shares]  # the endings so far of each environment's present episode
    owed = shares
    watch = EndlessWatch(sampler.agent_groups.is_game)
    while any(owed):
        job = Job(steps=_STEPS_AT_ONCE, quota=owed)
        rollout = sampler.collect_with(actors, job, keep=False, each_step=each_step, player_map=player_map)
        has_gained = False
        for ending in rollout.endings:
            running[ending.env].append(ending)
            if ending.moves is not None:  # the episode is over for all agents
                finished[ending.env].append(running[ending.env])
                running[ending.env] = []
                has_gained |= owed[ending.env] > 0  # the members of a batch go on when they owe no more
        if has_gained:
            watch.note_end()
        else:
            watch.note_steps(_STEPS_AT_ONCE)
        # An end in the rows need not be that of a whole episode (an Atari game has several lives), so count anew.
        owed = [max(share - len(episodes), 0) for share, episodes in zip(shares, finished, strict=True)]
    return [episode for share, episodes in zip(shares, finished, strict=True) for episode in episodes[:share]]
