"""The settings in an SB3 file as those of a Rollick model.

SB3 pickles whatever JSON can't hold. In `data`, such a value is a dict with the class under ":type:", and with the
object's attributes as SB3 printed them. Schedules and action noise are rebuilt from that text.
"""

import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rollick.errors import CheckpointError
from rollick.files.codec import Missing
from rollick.learning.hindsight_settings import SB3_HINDSIGHT_MODULE, HerReplayBuffer
from rollick.learning.schedules import LinearSchedule
from rollick.learning.settings import ModelSettings
from rollick.networks.action_noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from rollick.persistence.values import TORCH_CLASSES

_NOT_COPIED = (
    "policy_kwargs", "n_envs", "tensorboard_log", "device", "train_freq", "action_noise", "replay_buffer_class",
    "replay_buffer_kwargs",
)  # fmt: skip
"""The settings that are translated on their own, can't be read, or belong to the run that wrote the file."""
_TORCH_CLASSES_BY_TEXT = {str(kind): kind for kind in TORCH_CLASSES.values()}
_NUMBER = r"([-+.\deE]+)"
_SB3_EXTRACTOR = r"<class 'stable_baselines3\.common\.torch_layers\.(FlattenExtractor|NatureCNN|CombinedExtractor)'>"


def is_on_policy(data: Mapping[str, Any]) -> bool:
    """Whether an SB3 file's settings are those of PPO, A2C or TRPO."""
    return "gae_lambda" in data


def printed_array(text: object) -> Any:
    """The elements of an array that NumPy printed, as a flat array of float64. None if NumPy left some out."""
    if "..." in str(text):
        return None
    words = re.sub(r"[\[\],]", " ", str(text)).split()
    return np.array(words, np.float64)


def model_settings(data: Mapping[str, Any], settings_class: type[ModelSettings]) -> dict[str, Any]:
    """The arguments of a model's constructor that an SB3 file holds, apart from `policy_kwargs`."""
    known = settings_class.fields()
    settings = {name: _setting(value) for name, value in data.items() if name in known and name not in _NOT_COPIED}
    if "delta_std_schedule" in data:
        settings["delta_std"] = _setting(data["delta_std_schedule"])
    if "use_rms_prop" in known:
        settings["use_rms_prop"] = "optimizer_class" in data["policy_kwargs"]
    if data.get("action_noise") is not None:
        settings["action_noise"] = _action_noise(data["action_noise"])
    if (data.get("replay_buffer_class") or {}).get("__module__") == SB3_HINDSIGHT_MODULE:
        settings["replay_buffer_class"] = HerReplayBuffer
        settings["replay_buffer_kwargs"] = _hindsight_options(data["replay_buffer_kwargs"])
    if (data.get("replay_buffer_kwargs") or {}).get("handle_timeout_termination") is False:
        warnings.warn(
            "The file has handle_timeout_termination=False, but further training would bootstrap at time limits.",
            stacklevel=4,  # the caller of `from_sb3`
        )

    without_effect = []  # SB3 stores these all the same
    if not data.get("use_sde"):
        without_effect += ["sde_sample_freq", "use_sde_at_warmup"]
    if not isinstance(data.get("ent_coef"), str):
        without_effect.append("target_entropy")
    return {name: value for name, value in settings.items() if name not in without_effect}


def policy_kwargs(path: Path, data: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The `policy_kwargs` of an SB3 file. Those that it holds only as pickles must be among the `given` ones."""
    left_out = [":type:", "use_sde"]
    if not data.get("use_sde"):
        left_out += ["full_std", "use_expln", "clip_mean"]
        if not is_on_policy(data):
            left_out.append("log_std_init")
    kwargs = {name: value for name, value in data["policy_kwargs"].items() if name not in left_out}
    if re.fullmatch(_SB3_EXTRACTOR, str(kwargs.get("features_extractor_class"))):
        del kwargs["features_extractor_class"]  # the policy's name says as much

    # No policy setting is text, so text is how SB3 printed what JSON couldn't hold.
    printed = {name: value for name, value in kwargs.items() if isinstance(value, str)}
    for name, text in printed.items():
        if name in given:
            kwargs[name] = given[name]
        elif text in _TORCH_CLASSES_BY_TEXT:
            kwargs[name] = _TORCH_CLASSES_BY_TEXT[text]
        else:
            raise CheckpointError(
                f"{path} was saved with {name} = {text:.120}, and pickles aren't read. Pass it to from_sb3, as "
                f"policy_kwargs={{{name!r}: ...}}."
            )

    is_adam = kwargs.get("optimizer_class", torch.optim.Adam) is torch.optim.Adam
    if is_adam and isinstance(kwargs.get("optimizer_kwargs"), dict):  # SB3's own eps holds only where none are given
        kwargs["optimizer_kwargs"] = {"eps": 1e-8} | kwargs["optimizer_kwargs"]
    return kwargs


def _setting(stored: Any) -> Any:
    """A plain value as it is, or a pickled schedule rebuilt.

    Any other function becomes `Missing`: the model can act, and `learn` asks for the function.
    """
    if not isinstance(stored, dict):
        return stored
    if stored[":type:"] == "<class 'stable_baselines3.common.utils.LinearSchedule'>":
        return LinearSchedule(stored["start"], stored["end"], stored["end_fraction"])
    if stored[":type:"] == "<class 'stable_baselines3.common.utils.ConstantSchedule'>":
        return stored["val"]
    inner = str(stored.get("value_schedule"))  # what SB3's FloatSchedule wraps
    if match := re.fullmatch(rf"ConstantSchedule\(val={_NUMBER}\)", inner):
        return float(match[1])
    if match := re.fullmatch(rf"LinearSchedule\(start={_NUMBER}, end={_NUMBER}, end_fraction={_NUMBER}\)", inner):
        start, end, end_fraction = map(float, match.groups())
        return LinearSchedule(start, end, end_fraction)
    return Missing("a pickle in SB3's file")


def _hindsight_options(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The `replay_buffer_kwargs` of hindsight replay. A strategy that was given as an enum is there as it prints."""
    options = {name: value for name, value in stored.items() if name in HerReplayBuffer.fields()}
    if "goal_selection_strategy" in options:
        options["goal_selection_strategy"] = options["goal_selection_strategy"].removeprefix("GoalSelectionStrategy.")
    return options


def _action_noise(stored: Mapping[str, Any]) -> NormalActionNoise | OrnsteinUhlenbeckActionNoise | None:
    """A pickled action noise rebuilt. None, with a warning, if the text beside the pickle doesn't say enough."""
    kind = stored[":type:"].removeprefix("<class 'stable_baselines3.common.noise.").removesuffix("'>")
    if kind == "VectorizedActionNoise":  # which SB3 puts around the noise of several environments
        match = re.fullmatch(r"NormalActionNoise\(mu=(?P<mean>.*), sigma=(?P<sigma>.*)\)", stored["_base_noise"], re.S)
        if match:
            return NormalActionNoise(mean=printed_array(match["mean"]), sigma=printed_array(match["sigma"]))
    if kind == "NormalActionNoise":
        return NormalActionNoise(mean=printed_array(stored["_mu"]), sigma=printed_array(stored["_sigma"]))
    if kind == "OrnsteinUhlenbeckActionNoise":
        initial_noise = stored["initial_noise"]
        return OrnsteinUhlenbeckActionNoise(
            mean=printed_array(stored["_mu"]),
            sigma=printed_array(stored["_sigma"]),
            theta=stored["_theta"],
            dt=stored["_dt"],
            initial_noise=None if initial_noise is None else printed_array(initial_noise),
        )
    warnings.warn(
        f"The file's action noise, a {kind:.80}, is only a pickle, so further training would have none. Pass "
        "action_noise=... to from_sb3.",
        stacklevel=5,  # the caller of `from_sb3`
    )
    return None
