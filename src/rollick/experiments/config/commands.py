"""The command line that follows the advice of `rollick check`."""

import shlex

from rollick.experiments.config.envs import EnvPlan
from rollick.sampling.advice import Advice


def training_command(env: EnvPlan, advice: Advice) -> str:
    """The `rollick train` command for an environment, as it must be typed in a shell."""
    words = ["rollick", "train", env.id]
    for module in env.imports:
        words += ["--import", module]
    kwargs = dict(env.kwargs)
    if advice.time_limit is not None:
        kwargs["max_episode_steps"] = advice.time_limit
    if kwargs:
        words += ["--env-kwargs", repr(kwargs)]
    if advice.policy != "MlpPolicy":
        words += ["--policy", advice.policy]
    if advice.normalize:
        words.append("--normalize")
    if advice.squash_output:
        words.append("--squash-output")
    return shlex.join(words)
