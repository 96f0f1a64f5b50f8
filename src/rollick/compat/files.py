"""Reading an agent that Stable-Baselines3 saved, without running anything that the file holds.

Tensors are read with `weights_only=True`. Of the settings, SB3 pickles whatever JSON can't hold, under
":serialized:". That is dropped unread, and only the plain text that SB3 writes beside it is used.
"""

import io
import json
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rollick import checks
from rollick.compat import weights as sb3_weights
from rollick.envs.vectors import vec_normalize_in
from rollick.errors import CheckpointError, ConfigError
from rollick.files.archive import MANIFEST, located, understanding
from rollick.files.codec import Missing
from rollick.learning.schedules import LinearSchedule
from rollick.networks.action_noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from rollick.persistence.values import TORCH_CLASSES
from rollick.spaces.spec import MASK_KEY, has_mask
from rollick.training.model import Model

_TELLTALES = {
    "clip_range": "PPO", "cg_damping": "TRPO", "gae_lambda": "A2C", "exploration_fraction": "DQN",
    "target_entropy": "SAC", "policy_delay": "TD3",
}  # fmt: skip
_POLICY_MODULES = {
    *(f"stable_baselines3.{name}.policies" for name in ("common", "dqn", "sac", "td3")),
    *(f"sb3_contrib.common.{name}.policies" for name in ("recurrent", "maskable")),
}
_CLASSES = {str(kind): kind for kind in TORCH_CLASSES.values()}
_NOT_TAKEN = ("policy_kwargs", "n_envs", "tensorboard_log", "device", "train_freq", "action_noise")
_NUMBER = r"([-+.\deE]+)"


def read_agent(cls: type[Model], given: Any, env: Any, overrides: dict[str, Any]) -> Any:
    path = located(Path(checks.path("path", given)))
    if env is None:
        raise ConfigError("from_sb3 needs env=..., since the file holds its spaces only as pickles, which aren't read.")
    data, members = _read(path)
    overrides = checks.mapping("custom_objects", overrides.pop("custom_objects", None)) | overrides
    own_kwargs = checks.mapping("policy_kwargs", overrides.pop("policy_kwargs", None))
    with understanding(path):
        _check_algorithm(path, data, cls)
        weights = members["policy"]
        name, net_arch = sb3_weights.policy_name(weights, data), sb3_weights.net_arch(weights)
        settings = _settings(data, cls)
        kwargs = _policy_kwargs(path, data, own_kwargs) | {"net_arch": net_arch} | own_kwargs
    if "train_freq" in data and "train_freq" not in overrides:
        warnings.warn(
            f"{path} holds train_freq only as a pickle, so further training would use the default. Pass "
            "train_freq=... to from_sb3.",
            stacklevel=3,
        )
    if {"action_noise", "noise_type"} & set(overrides):
        settings.pop("action_noise", None)
    model = cls(overrides.pop("policy", name), env, **settings | overrides | {"policy_kwargs": kwargs})
    try:
        with understanding(path):
            _check_actions(path, data["action_space"], model.action_space)
            if has_mask(model.observation_space):
                raise CheckpointError(
                    f"SB3 feeds the observation's {MASK_KEY!r} to the network, and Rollick takes it as a mask only, so "
                    f"the weights of {path} don't fit. Wrap env to give that key another name."
                )
            state = model.parts.state_dict()
            state["weights"] = sb3_weights.fitted(path, weights | members["pytorch_variables"], model.policy, data)
            state["optimisers"] = sb3_weights.optimisers(path, members, model, data)
            steps = [int(own["step"]) for own in next(iter(state["optimisers"].values())).values() if "step" in own]
            state["counters"] |= {
                "num_timesteps": checks.whole(0)("num_timesteps", data["num_timesteps"]),
                "num_updates": max(steps, default=checks.whole(0)("_n_updates", data.get("_n_updates", 0))),
                "progress": float(np.clip(data.get("_current_progress_remaining", 1.0), 0, 1)),
            }
            model.parts.load_state_dict(state)
    except BaseException:
        model.close()
        raise
    if "gae_lambda" in data and data.get("_last_original_obs") and vec_normalize_in(env) is None:
        warnings.warn(
            f"{path} was trained in a VecNormalize, whose statistics it doesn't hold. Unless that normalised only "
            "rewards, the agent will act badly. Pass env=VecNormalize.load(...).",
            stacklevel=3,
        )
    return model


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings, and the content of each torch file."""
    try:
        with open(path, "rb") as file, understanding(path), zipfile.ZipFile(file) as archive:
            names = archive.namelist()
            if not {"data", "policy.pth"} <= set(names):
                ours = " It is Rollick's own: use load." if MANIFEST in names else ""
                raise CheckpointError(f"{path} is no agent of Stable-Baselines3: it lacks data or policy.pth.{ours}")
            if (unpacked := sum(m.file_size for m in archive.infolist())) > 20 * path.stat().st_size + (1 << 26):
                raise ValueError(f"its members declare {unpacked:,} bytes")
            data = json.loads(archive.read("data"), object_hook=_without_pickle)
            members = {
                name.removesuffix(".pth"): _tensors(path, name, archive.read(name))
                for name in names
                if name.endswith(".pth")
            }
            # The only other variable is a fixed ent_coef, which the settings have too.
            variables = {k: v for k, v in (members.get("pytorch_variables") or {}).items() if k == "log_ent_coef"}
            return dict(data), members | {"pytorch_variables": variables}
    except OSError as error:
        raise CheckpointError(f"{path} can't be read: {error.strerror or error}.") from None


def _without_pickle(node: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in node.items() if key != ":serialized:"}


def _tensors(path: Path, name: str, content: bytes) -> Any:
    try:
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:
        raise CheckpointError(
            f"{name} in {path} is damaged, or holds more than tensors, and is not read ({type(error).__name__})."
        ) from error


def _check_algorithm(path: Path, data: Mapping[str, Any], cls: type[Model]) -> None:
    found = next((name for key, name in _TELLTALES.items() if key in data), "unknown")
    is_ddpg = found == "TD3" and (data["policy_delay"], data["target_noise_clip"]) == (1, 0)
    if cls.algorithm_name not in (found, "DDPG" if is_ddpg else found):
        remedy = "" if found == "unknown" else f" Use {found}.from_sb3."
        raise CheckpointError(f"{path} holds an agent of the algorithm {found}, not {cls.algorithm_name}.{remedy}")
    if (module := data["policy_class"].get("__module__")) not in _POLICY_MODULES:
        raise CheckpointError(
            f"{path} holds a policy class from the module {module!r:.80}, and only SB3's own can be translated. Build "
            "the model, and copy the weights into model.policy."
        )


def _settings(data: Mapping[str, Any], cls: type[Model]) -> dict[str, Any]:
    known = cls.settings_class.fields()
    settings = {name: _schedule(value) for name, value in data.items() if name in known and name not in _NOT_TAKEN}
    idle = [] if data.get("use_sde") else ["sde_sample_freq", "use_sde_at_warmup"]  # SB3 keeps these to no effect
    idle += [] if isinstance(data.get("ent_coef"), str) else ["target_entropy"]
    if "use_rms_prop" in known:
        settings["use_rms_prop"] = "optimizer_class" in data["policy_kwargs"]
    if data.get("action_noise") is not None:
        settings["action_noise"] = _noise(data["action_noise"])
    return {name: value for name, value in settings.items() if name not in idle}


def _schedule(value: Any) -> Any:
    """A function becomes `Missing`: the model can act, and `learn` asks for it."""
    if not isinstance(value, dict):
        return value
    if value[":type:"] == "<class 'stable_baselines3.common.utils.LinearSchedule'>":
        return LinearSchedule(value["start"], value["end"], value["end_fraction"])
    text = str(value.get("value_schedule"))
    if value[":type:"] == "<class 'stable_baselines3.common.utils.ConstantSchedule'>":
        return value["val"]
    if match := re.fullmatch(rf"ConstantSchedule\(val={_NUMBER}\)", text):
        return float(match[1])
    if match := re.fullmatch(rf"LinearSchedule\(start={_NUMBER}, end={_NUMBER}, end_fraction={_NUMBER}\)", text):
        return LinearSchedule(*map(float, match.groups()))
    return Missing("a pickle in SB3's file")


def _numbers(text: Any) -> Any:
    """An array as NumPy prints it. None if that left some out."""
    return None if "..." in str(text) else np.array(re.sub(r"[\[\],]", " ", str(text)).split(), np.float64)


def _noise(noise: Mapping[str, Any]) -> Any:
    kind = noise[":type:"].removeprefix("<class 'stable_baselines3.common.noise.").removesuffix("'>")
    if kind == "VectorizedActionNoise":  # which SB3 puts around the noise of several environments
        text = re.fullmatch(r"(\w+)\(mu=(.*), sigma=(.*)\)", noise["_base_noise"], re.DOTALL)
        if text and text[1] == "NormalActionNoise":
            return NormalActionNoise(_numbers(text[2]), _numbers(text[3]))
    if kind == "NormalActionNoise":
        return NormalActionNoise(_numbers(noise["_mu"]), _numbers(noise["_sigma"]))
    if kind == "OrnsteinUhlenbeckActionNoise":
        start = None if noise["initial_noise"] is None else _numbers(noise["initial_noise"])
        shape = (_numbers(noise["_mu"]), _numbers(noise["_sigma"]), noise["_theta"], noise["_dt"])
        return OrnsteinUhlenbeckActionNoise(*shape, start)
    warnings.warn(
        f"The file's action noise, a {kind:.80}, is only a pickle, so further training would have none. Pass "
        "action_noise=... to from_sb3.",
        stacklevel=5,
    )
    return None


def _policy_kwargs(path: Path, data: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    stored = {name: value for name, value in data["policy_kwargs"].items() if name not in (":type:", "use_sde")}
    if not data.get("use_sde"):
        idle = ("full_std", "use_expln", "clip_mean", *(() if "gae_lambda" in data else ("log_std_init",)))
        stored = {name: value for name, value in stored.items() if name not in idle}
    if re.fullmatch(
        r"<class 'stable_baselines3\.common\.torch_layers\.(FlattenExtractor|NatureCNN|CombinedExtractor)'>",
        str(stored.get("features_extractor_class")),
    ):
        del stored["features_extractor_class"]  # the policy's name says as much
    # No policy setting is text, so text is how SB3 printed what JSON couldn't hold.
    for name, value in [(name, value) for name, value in stored.items() if isinstance(value, str)]:
        if name not in given and value not in _CLASSES:
            raise CheckpointError(
                f"{path} was saved with {name} = {value:.120}, and pickles aren't read. Pass it to from_sb3, as "
                f"policy_kwargs={{{name!r}: ...}}."
            )
        stored[name] = given.get(name, _CLASSES.get(value))
    is_adam = stored.get("optimizer_class", torch.optim.Adam) is torch.optim.Adam
    if is_adam and isinstance(stored.get("optimizer_kwargs"), dict):  # SB3's own eps holds only where none are given
        stored["optimizer_kwargs"] = {"eps": 1e-8} | stored["optimizer_kwargs"]
    return stored


def _check_actions(path: Path, stored: Mapping[str, Any], space: Any) -> None:
    """Weights of the right shape would give other actions under other bounds."""
    same = any(stored[":type:"].endswith(f".{base.__name__}'>") for base in type(space).__mro__)
    for name in ("low", "high", "n", "nvec"):
        if name in stored and (numbers := _numbers(stored[name])) is not None:
            own = np.ravel(getattr(space, name, ()))
            same = same and own.shape == numbers.shape and np.allclose(own, numbers, rtol=1e-5)
    if not same:
        described = {name: stored[name] for name in (":type:", "low", "high", "n", "nvec") if name in stored}
        raise CheckpointError(f"{path} is for the action space {described!r:.300}, and env has {space}.")
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and np.any(space.start):
        raise CheckpointError(
            f"SB3 numbers actions from 0, whatever the start of {space}, so the agent would act otherwise here. Give "
            "env an action space that starts at 0."
        )
