"""From what the user asked for to the space and the goal of a search. Bad input is refused here, before any run."""

import contextlib
import dataclasses
from typing import Any

from rollick import checks
from rollick.envs import source
from rollick.errors import ConfigError
from rollick.experiments import runs
from rollick.experiments.config.envs import EnvPlan
from rollick.experiments.config.given import options_layer
from rollick.experiments.config.plan import Plan, resolve
from rollick.experiments.config.players import LEARN, SELF
from rollick.experiments.lineup import Lineup
from rollick.experiments.tuning.request import Request
from rollick.experiments.tuning.runs import Goal
from rollick.experiments.tuning.space import GivenSpace, Space
from rollick.sampling.sampler import Sampler
from rollick.spaces.spec import Spec


def understand(request: Request) -> tuple[Space, Goal]:
    """The checked space and goal. The space's plan has the search's seed, if one is given."""
    given = GivenSpace.read(request.space)
    options = [*request.options, *given.fixed]
    if "total_timesteps" in options_layer(options):
        raise ConfigError("The length of a search's runs is called steps.")
    if request.seed is not None:
        options.append(("seed", request.seed))
    if request.steps is not None:
        options.append(("steps", request.steps))
    if request.python_env is None:
        plan = resolve(options, request.config, request.entry, request.imports)
    else:
        plan = _plan_from_python(request, options)
    plan.players = runs.located(plan.players)
    goal = Goal(request.score, request.minimize, request.threshold, request.eval_episodes)
    spec = _learners_spec(plan, goal)
    if goal.score is not None and plan.settings["fallback_action"] is None:  # which a random player lacks
        goal.measure("random", plan, n_episodes=1, seed=0)  # a misspelt key is refused now
    return Space.of(plan, options, given, spec), goal


def described(request: Request, space: Space, goal: Goal) -> dict[str, Any]:
    """All that must be the same for a search to go on, apart from its seed."""
    plan = space.start
    incidental = {"preset", "total_timesteps", *plan.algorithm.settings_class.placement}
    settings = {name: value for name, value in plan.as_json().items() if name not in incidental}
    ranges = {f"the space of {name}": entry for name, entry in space.as_json().items()}
    settings[runs.ENV_MAKING] = runs.env_digest(plan.env)
    return settings | ranges | dataclasses.asdict(goal) | {"steps": request.steps, "seeds": request.seeds}


def _plan_from_python(request: Request, options: list[tuple[str, Any]]) -> Plan:
    """The plan for arguments that may hold what no file can: a factory, classes, and text that is to stay text."""
    env = EnvPlan.of(request.python_env)
    named = dict(options)
    env_kwargs = checks.mapping("env_kwargs", named.get("env_kwargs"))
    apart = {"env_kwargs"}
    if isinstance(named.get("policy"), type):
        apart.add("policy")
    options = [(name, value) for name, value in options if name not in apart]
    if isinstance(named.get("algo"), type) and "preset" not in named:
        options.append(("preset", False))
    if env.maker is None:
        plan = resolve([("env", env.id), *options], request.config)
    else:
        plan = resolve(options, request.config, own_env=env)
    plan.env = dataclasses.replace(plan.env, kwargs=plan.env.kwargs | env_kwargs)
    if "policy" in apart:
        plan.policy = named["policy"]
    return plan


def _learners_spec(plan: Plan, goal: Goal) -> Spec:
    """The spaces of the agent that is tuned. A game that gives it no score is refused."""
    fallback_action = plan.settings["fallback_action"]
    with Sampler(plan.env.given, backend="inline", seed=0, fallback_action=fallback_action) as sampler:
        groups = sampler.agent_groups
    agent = groups.agents[0]
    if plan.players and groups.is_game:
        if LEARN in plan.players.values():
            raise ConfigError(
                "A score against another learner rises when that one gets worse. Tune against fixed players, such as "
                "random or a saved agent."
            )
        players = Lineup.of(plan.players, groups.agents).players
        agent = next(agent for agent, player in players.items() if player == SELF)
    elif plan.players:
        raise ConfigError(f"--players is for a PettingZoo game, and {plan.env.id} has one agent. Leave it out.")
    elif len(groups.agents) > 1 and goal.threshold is not None and goal.score is None and _takes_turns(plan.env):
        raise ConfigError(
            "A threshold is for the returns of training, which say little in self-play. Give fixed players, as in "
            f"--players {groups.agents[-1]}=random."
        )
    plan.algorithm(plan.policy, None, **plan.settings).check_spaces(groups.specs[agent])  # type: ignore[attr-defined]
    return groups.specs[agent]


def _takes_turns(env: EnvPlan) -> bool:
    with contextlib.closing(env.build()) as instance:
        return source.descends_from(instance, "AECEnv")
