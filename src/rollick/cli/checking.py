"""The command `check`."""

import shlex

import rollick
from rollick.cli.output import say
from rollick.cli.parameters import Count, Imports, Settings, Whole, named_values


def check(
    env: str,
    /,
    *,
    steps: Count = 1000,
    seed: Whole = 0,
    env_kwargs: str | None = None,
    imports: Imports = None,
    settings: Settings = None,
) -> int:
    """Report what about an environment would hurt training, and how to train on it. A problem gives exit status 1.

    Args:
        env: A Gymnasium or PettingZoo id. `module:Env-v0` imports the module first.
        steps: How many random steps to play.
        seed: Decides the episodes and the actions.
        env_kwargs: Arguments of the environment: "dict(g=9.81)", or --env-kwargs.g 9.81.
        imports: Import this module first. May be repeated.
    """
    from rollick.experiments import runs
    from rollick.experiments.config.commands import training_command
    from rollick.experiments.lineup import players_to_advise

    plan = runs.find_env(None, env, env_kwargs, imports or (), named_values(settings))
    findings = rollick.check(plan.given, steps, seed)
    say(findings.report())
    if findings.advice is not None:
        command = " ".join([training_command(plan, findings.advice), *map(shlex.quote, players_to_advise(plan))])
        say(f"\nTo train on it:\n\n{command}")
    return 1 if findings.problems else 0
