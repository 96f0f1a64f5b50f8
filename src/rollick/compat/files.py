"""Reading an agent that Stable-Baselines3 saved, without running anything that the file holds.

Tensors are read with `weights_only=True`. Of the settings, SB3 pickles whatever JSON can't hold, under
":serialized:". That is dropped unread, and only the plain text that SB3 writes beside it is used.
"""

import io
import json
import os
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from gymnasium import spaces

from rollick import checks
from rollick.compat import settings as sb3_settings
from rollick.compat import weights as sb3_weights
from rollick.compat.policies import POLICY_MODULES
from rollick.envs.vectors import vec_normalize_in
from rollick.errors import CheckpointError, ConfigError
from rollick.files.archive import MANIFEST, locate, reporting_damage
from rollick.files.codec import Missing
from rollick.networks.policy import Policy
from rollick.networks.sb3_inputs import SB3Inputs
from rollick.spaces.spec import MASK_KEY, has_mask
from rollick.training.model import Model

ModelT = TypeVar("ModelT", bound=Model[Any])

_ALGORITHM_BY_SETTING = {
    "clip_range": "PPO",
    "cg_damping": "TRPO",
    "n_delta": "ARS",
    "gae_lambda": "A2C",
    "n_quantiles": "QRDQN",
    "exploration_fraction": "DQN",
    "top_quantiles_to_drop_per_net": "TQC",
    "target_entropy": "SAC",
    "policy_delay": "TD3",
}
"""A file doesn't name its algorithm. The first of these settings that it has tells which it is."""
_ACTION_SPACE_FIELDS = ("low", "high", "n", "nvec")
# An archive may unpack to this many times its own size, and this many bytes more.
_MOST_COMPRESSION = 20
_SPARE_BYTES = 1 << 26


def read_agent(cls: type[ModelT], given: str | os.PathLike[str], env: Any, overrides: dict[str, Any]) -> ModelT:
    """Make a model with the settings, weights, optimiser states and counters of an SB3 file.

    Args:
        cls: The model's class, which must be of the file's algorithm.
        given: The file's path, with or without ".zip".
        env: The environment, which supplies the spaces.
        overrides: Settings that take the place of the file's. SB3's `custom_objects` may be among them.
    """
    path = locate(Path(checks.path("path", given)))
    if env is None:
        raise ConfigError("from_sb3 needs env=..., since the file holds its spaces only as pickles, which aren't read.")
    data, members = _read_archive(path)
    overrides = checks.mapping("custom_objects", overrides.pop("custom_objects", None)) | overrides
    given_kwargs = checks.mapping("policy_kwargs", overrides.pop("policy_kwargs", None))

    with reporting_damage(path):
        _check_algorithm(path, data, cls.name_in_files)
        _check_policy_class(path, data)
        policy_name = sb3_weights.policy_name(members["policy"], data)
        net_arch = sb3_weights.net_arch(members["policy"])
        settings = sb3_settings.model_settings(data, cls.settings_class)
        if isinstance(settings.get("target_entropy"), Missing):  # TQC pickles what "auto" came to, and nothing else
            settings["target_entropy"] = "auto"
        stored_kwargs = sb3_settings.policy_kwargs(path, data, given_kwargs)
        if cls.name_in_files == "CrossQ":
            stored_kwargs = _with_adams_own_betas(stored_kwargs)
        policy_kwargs = stored_kwargs | {"net_arch": net_arch} | given_kwargs
    _warn_of_lost_train_freq(path, data, overrides)
    if "action_noise" in overrides or "noise_type" in overrides:
        settings.pop("action_noise", None)
    policy = overrides.pop("policy", policy_name)
    settings = settings | overrides | {"policy_kwargs": policy_kwargs}

    model = cls(policy, env, **settings)
    try:
        with reporting_damage(path):
            _check_action_space(path, data["action_space"], model.action_space)
            _check_observation_space(path, model.policy)
            weights = members["policy"] | members["pytorch_variables"]
            state = model.parts.state_dict()
            state["weights"] = sb3_weights.fitted(path, weights, model.policy, data)
            state["optimisers"] = sb3_weights.optimisers(path, members, model, data)
            state["counters"] |= _counters(data, state["optimisers"])
            model.parts.load_state_dict(state)
    except BaseException:
        model.close()
        raise
    _warn_of_lost_normalisation(path, data, env)
    return model


def _read_archive(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings, which SB3 calls `data`, and the content of each torch file, by its name without ".pth"."""
    try:
        with open(path, "rb") as file, reporting_damage(path), zipfile.ZipFile(file) as archive:
            _check_members(path, archive)
            data = json.loads(archive.read("data"), object_hook=_without_pickle)
            members = {
                name.removesuffix(".pth"): _load_tensors(path, name, archive.read(name))
                for name in archive.namelist()
                if name.endswith(".pth")
            }
            # The only other variable is a fixed ent_coef, which the settings have too.
            variables = members.get("pytorch_variables") or {}
            members["pytorch_variables"] = {name: value for name, value in variables.items() if name == "log_ent_coef"}
            return dict(data), members
    except OSError as error:
        raise CheckpointError(f"{path} can't be read: {error.strerror or error}.") from None


def _check_members(path: Path, archive: zipfile.ZipFile) -> None:
    """Refuse an archive that is not SB3's, or that would unpack to far more than its size."""
    names = archive.namelist()
    if "data" not in names or "policy.pth" not in names:
        remedy = " It is Rollick's own: use load." if MANIFEST in names else ""
        raise CheckpointError(f"{path} is no agent of Stable-Baselines3: it lacks data or policy.pth.{remedy}")
    unpacked_bytes = sum(member.file_size for member in archive.infolist())
    if unpacked_bytes > _MOST_COMPRESSION * path.stat().st_size + _SPARE_BYTES:
        raise ValueError(f"its members declare {unpacked_bytes:,} bytes")


def _without_pickle(node: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in node.items() if key != ":serialized:"}


def _load_tensors(path: Path, name: str, content: bytes) -> Any:
    try:
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:
        raise CheckpointError(
            f"{name} in {path} is damaged, or holds more than tensors, and is not read ({type(error).__name__})."
        ) from error


def _with_adams_own_betas(kwargs: dict[str, Any]) -> dict[str, Any]:
    """CrossQ's `policy_kwargs` as they work in sb3-contrib, where any `optimizer_kwargs` displace its betas."""
    is_adam = kwargs.get("optimizer_class", torch.optim.Adam) in (torch.optim.Adam, torch.optim.AdamW)
    if not is_adam or kwargs.get("optimizer_kwargs") is None:
        return kwargs
    return kwargs | {"optimizer_kwargs": {"betas": (0.9, 0.999)} | kwargs["optimizer_kwargs"]}


def _counters(data: Mapping[str, Any], optimisers: Mapping[str, Any]) -> dict[str, float]:
    """The model's counters of environment steps, gradient steps and progress."""
    # SB3's `_n_updates` counts epochs in PPO, so the optimiser's own count comes first.
    first_optimiser = next(iter(optimisers.values()))
    gradient_steps = [int(state["step"]) for state in first_optimiser.values() if "step" in state]
    num_timesteps = checks.whole(0)("num_timesteps", data["num_timesteps"])
    stored_updates = checks.whole(0)("_n_updates", data.get("_n_updates", 0))
    return {
        "num_timesteps": num_timesteps,
        "num_updates": max(gradient_steps, default=stored_updates),
        "progress": float(np.clip(data.get("_current_progress_remaining", 1.0), 0, 1)),
    }


def _check_algorithm(path: Path, data: Mapping[str, Any], wanted: str) -> None:
    """Refuse a file of another algorithm than `wanted`. SB3's DDPG is a TD3 without delay or target noise."""
    found = next((name for setting, name in _ALGORITHM_BY_SETTING.items() if setting in data), "unknown")
    if found == "SAC" and "policy_delay" in data:
        found = "CrossQ"
    accepted = [found]
    if found == "TD3" and (data["policy_delay"], data["target_noise_clip"]) == (1, 0):
        accepted.append("DDPG")
    if wanted not in accepted:
        remedy = "" if found == "unknown" else f" Use {found}.from_sb3."
        raise CheckpointError(f"{path} holds an agent of the algorithm {found}, not {wanted}.{remedy}")


def _check_policy_class(path: Path, data: Mapping[str, Any]) -> None:
    module = data["policy_class"].get("__module__")
    if module not in POLICY_MODULES:
        raise CheckpointError(
            f"{path} holds a policy class from the module {module!r:.80}, and only SB3's own can be translated. Build "
            "the model, and copy the weights into model.policy."
        )


def _check_action_space(path: Path, stored: Mapping[str, Any], space: spaces.Space[Any]) -> None:
    """Refuse a space in which weights of the right shape would give other actions, such as one with other limits."""
    if not _is_same_space(stored, space):
        described = {name: stored[name] for name in (":type:", *_ACTION_SPACE_FIELDS) if name in stored}
        raise CheckpointError(f"{path} is for the action space {described!r:.300}, and env has {space}.")
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and np.any(space.start):
        raise CheckpointError(
            f"SB3 numbers actions from 0, whatever the start of {space}, so the agent would act otherwise here. Give "
            "env an action space that starts at 0."
        )


def _is_same_space(stored: Mapping[str, Any], space: spaces.Space[Any]) -> bool:
    """Whether `space` agrees with all that SB3 printed in full of a pickled action space."""
    has_same_class = any(stored[":type:"].endswith(f".{base.__name__}'>") for base in type(space).__mro__)
    printed = {name: sb3_settings.printed_array(stored[name]) for name in _ACTION_SPACE_FIELDS if name in stored}
    for name, expected in printed.items():
        if expected is None:
            continue
        found = np.ravel(getattr(space, name, ()))
        if found.shape != expected.shape or not np.allclose(found, expected, rtol=1e-5):
            return False
    return has_same_class


def _check_observation_space(path: Path, policy: Policy) -> None:
    if has_mask(policy.observation_space) and not isinstance(policy.inputs, SB3Inputs):
        raise CheckpointError(
            f"SB3 feeds the observation's {MASK_KEY!r} to the network, and Rollick takes it as a mask only, so "
            f"the weights of {path} don't fit. Wrap env to give that key another name."
        )


def _warn_of_lost_train_freq(path: Path, data: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
    if "train_freq" in data and "train_freq" not in overrides:
        warnings.warn(
            f"{path} holds train_freq only as a pickle, so further training would use the default. Pass "
            "train_freq=... to from_sb3.",
            stacklevel=4,  # the caller of `from_sb3`
        )


def _warn_of_lost_normalisation(path: Path, data: Mapping[str, Any], env: object) -> None:
    # In an algorithm without replay, SB3 sets `_last_original_obs` only under a VecNormalize.
    if "buffer_size" not in data and data.get("_last_original_obs") and vec_normalize_in(env) is None:
        warnings.warn(
            f"{path} was trained in a VecNormalize, whose statistics it doesn't hold. Unless that normalised only "
            "rewards, the agent will act badly. Pass env=VecNormalize.load(...).",
            stacklevel=4,  # the caller of `from_sb3`
        )
