"""The commands: their options and their help."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, TextIO

from cyclopts import Parameter
from cyclopts.validators import Number

Imports = Annotated[list[str] | None, Parameter(name="--import")]
Count = Annotated[int, Parameter(validator=Number(gte=1))]


def say(message: object, file: TextIO | None = None) -> None:
    """Print plain text. Control characters are spelt out, so that a name or a file can't steer the terminal."""
    text = re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: repr(match[0])[1:-1], str(message))
    print(text, file=file, flush=True)


def train(
    env: str | None = None,
    /,
    *,
    algo: str | None = None,
    steps: str | None = None,
    seed: str | None = None,
    config: Path | None = None,
    entry: str | None = None,
    preset: str | None = None,
    out: Path | None = None,
    log: list[str] | None = None,
    eval_episodes: Annotated[int, Parameter(validator=Number(gte=0))] = 20,
    dry_run: bool = False,
    imports: Imports = None,
    settings: Annotated[list[str] | None, Parameter(name="--set", show=False, allow_leading_hyphen=True)] = None,
) -> None:
    """Train an agent, evaluate it, and save it.

    Every setting of the algorithm is an option too, as in `--n-envs 8 --learning-rate lin_3e-4 --net-arch 256 256
    --normalize`. `--dry-run` lists them.

    Args:
        env: A Gymnasium or PettingZoo id. `module:Env-v0` imports the module first.
        algo: PPO (the default), A2C, TRPO, DQN, Rainbow, SAC, TD3 or DDPG.
        steps: How many environment steps to take. By default the preset's or the file's, or else 100k.
        seed: Decides the whole run. By default one is drawn.
        config: A YAML, TOML or JSON file of settings, or one of RL Zoo's. It takes the place of the preset.
        entry: Which entry of a Zoo file to use. By default that of the environment.
        preset: Start from another environment's tuned settings. --no-preset starts from the defaults.
        out: The run's folder, which must be new or empty. By default a new one in runs/.
        log: Log to stdout, json, tensorboard or wandb too, beside CSV. May be repeated.
        eval_episodes: How many episodes the final evaluation plays.
        dry_run: Print the resolved settings as JSON, and train nothing.
        imports: Import this module first, and let the settings file name its wrappers. May be repeated.
    """
    from rollick.integrations import runs
    from rollick.integrations.config.plan import resolve

    named = {"env": env, "algo": algo, "steps": steps, "seed": seed, "preset": preset}
    options = [(name, value) for name, value in named.items() if value is not None] + _pairs(settings)
    plan = resolve(options, config, entry, imports or (), dry_run)
    if dry_run:
        print(json.dumps(plan.as_json(), indent=2))
    else:
        formats = [name for listed in log or () for name in listed.split(",")]
        say(f"Saved the agent as {runs.train(plan, out, formats, eval_episodes, say)}")


def _pairs(settings: list[str] | None) -> list[tuple[str, str]]:
    return [(name, value) for name, _, value in (setting.partition("=") for setting in settings or ())]


ALL: dict[str, Any] = {"train": train}
