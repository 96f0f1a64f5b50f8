"""How to train on an environment that `rollick.check` has played, as code that can be pasted."""

import json
from dataclasses import dataclass
from typing import Any

from rollick.envs.source import is_env


@dataclass
class Advice:
    """The choices that an environment needs. Its text is Python code that makes them.

    Attributes:
        env: The environment as it was given to `check`.
        policy: The name of a policy.
        normalize, squash_output: Whether these settings are needed.
        time_limit: The steps after which to cut episodes that don't end by themselves.
        mask_method: A method of the unwrapped environment that does the work of `action_masks`.
        fallback_action: The one that was given to `check`.
    """

    env: Any
    policy: str = "MlpPolicy"
    normalize: bool = False
    squash_output: bool = False
    time_limit: int | None = None
    mask_method: str | None = None
    fallback_action: Any = None

    def __str__(self) -> str:
        env = _spelling(self.env)
        lines = ["import rollick", ""]
        changes = self._changes()
        if changes:
            lines = ["import gymnasium", *lines, "", "def make_advised_env():", f"    made = {self._making()}"]
            lines += [*changes, "    return made", "", ""]
            env = "make_advised_env()" if is_env(self.env) else "make_advised_env"
        if _spelling(self.env) == "env":
            lines.insert(0, "# `env` is what was given to rollick.check.")

        arguments = [f'"{self.policy}"', env]
        if self.normalize:
            arguments.append("normalize=True")
        if self.squash_output:
            arguments.append('policy_kwargs={"squash_output": True}')
        if self.fallback_action is not None:
            action = self.fallback_action
            arguments.append(f"fallback_action={action.tolist() if hasattr(action, 'tolist') else action!r}")
        lines.append(f"model = rollick.PPO({', '.join(arguments)})")
        lines.append("model.learn(100_000, progress_bar=True)")
        return "\n".join(lines)

    def _making(self) -> str:
        """The expression that gives an instance of the environment."""
        env = _spelling(self.env)
        if isinstance(self.env, str):
            return f"gymnasium.make({env})"
        return env if is_env(self.env) else f"{env}()"

    def _changes(self) -> list[str]:
        """The lines of a function's body that change the environment `made`."""
        lines = []
        if self.mask_method is not None:
            lines.append(f"    made.unwrapped.action_masks = made.unwrapped.{self.mask_method}")
        if self.time_limit is not None:
            lines.append(f"    made = gymnasium.wrappers.TimeLimit(made, {self.time_limit})")
        return lines


def _spelling(env: object) -> str:
    """An id in quotes, or the name of a class or a function. All else is called "env"."""
    if isinstance(env, str):
        return json.dumps(env, ensure_ascii=False)
    name = getattr(env, "__name__", "") if callable(env) else ""
    return name if name.isidentifier() else "env"
