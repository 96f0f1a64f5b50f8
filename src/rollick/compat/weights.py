"""SB3's tensors under our names, and in our layout."""

import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import Tensor

from rollick.errors import CheckpointError
from rollick.networks.encoders import UserEncoder
from rollick.spaces.tree import Array

Weights = Mapping[str, Tensor]
_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")
_OPTIMISERS = {  # ours: their file, and the start of its parameters' names
    "policy": ("policy.optimizer", ""),
    "q_net": ("policy.optimizer", "q_net."),
    "actor": ("actor.optimizer", "actor."),
    "critic": ("critic.optimizer", "critic."),
    "ent_coef": ("ent_coef_optimizer", "log_ent_coef"),
}


def policy_name(weights: Weights, data: Mapping[str, Any]) -> str:
    nested = "dict" in data["observation_space"][":type:"]
    has_images = any("features_extractor.cnn." in name for name in weights)
    # An encoder of the user's is given images as a CnnPolicy's is.
    pixels = (
        data["observation_space"].get("dtype") == "uint8" and len(data["observation_space"].get("_shape") or ()) == 3
    )
    is_custom = "torch_layers" not in str(data["policy_kwargs"].get("features_extractor_class", "torch_layers"))
    encoder = "MultiInput" if nested else "Cnn" if has_images or (pixels and is_custom) else "Mlp"
    return f"{encoder}{'Lstm' if 'lstm_actor.weight_ih_l0' in weights else ''}Policy"


def net_arch(weights: Weights) -> Any:
    """From the tensors' shapes, since the defaults have changed between SB3's versions."""

    def widths(stack: str) -> list[int]:
        return [
            len(value)
            for name, value in weights.items()
            if re.fullmatch(rf"{stack}\.\d+\.weight", name) and value.ndim == 2
        ]

    if "action_net.weight" in weights:
        return {"pi": widths("mlp_extractor.policy_net"), "vf": widths("mlp_extractor.value_net")}
    if "critic.qf0.0.weight" in weights:
        return {"pi": widths("actor.latent_pi") or widths("actor.mu")[:-1], "qf": widths("critic.qf0")[:-1]}
    return widths("q_net.q_net")[:-1]


def fitted(path: Path, weights: Weights, policy: Any, data: Mapping[str, Any]) -> dict[str, Array]:
    """The policy's own weights, with the file's in their place. Every tensor on either side must find its match."""
    own = policy.copy_of_weights()
    found = _translate({name: tensor.detach().numpy() for name, tensor in weights.items()}, policy, data)
    needed = {name for name, value in own.items() if value.size and name not in ("inputs.moments", "log_ent_coef")}
    faults = [f"the file lacks {name}" for name in sorted(needed - set(found))]
    faults += [f"the model has no {name}" for name in found if name not in own]
    faults += [
        f"{name} has the shape {value.shape} in the file and {own[name].shape} in the model"
        for name, value in found.items()
        if name in own and value.shape != own[name].shape
    ]
    faults += [f"{name} isn't finite" for name, value in found.items() if not np.isfinite(value).all()]
    if faults:
        raise CheckpointError(
            f"{path} doesn't fit a model for this environment: {'; '.join(faults[:3])}. Give env the wrappers that "
            "the agent was trained with."
        )
    return own | found  # type: ignore[no-any-return]


def optimisers(path: Path, members: Mapping[str, Any], model: Any, data: Mapping[str, Any]) -> dict[str, Any]:
    """Each optimiser's state, whose tensors are laid out like the weights that they belong to."""
    weights = members["policy"] | members["pytorch_variables"]
    states: dict[str, Any] = {}
    for ours in model._optimisers:
        member, prefix = _OPTIMISERS[ours]
        # A file numbers the parameters in the order of the state_dict, which lists a shared one under each name.
        names = list({weights[name].data_ptr(): name for name in reversed(weights)}.values())
        names = [name for name in weights if name in names and name.startswith(prefix) and not name.endswith(_BUFFERS)]
        stored, states[ours] = members.get(member), {}
        if stored is None or sum(len(group["params"]) for group in stored["param_groups"]) != len(names):
            warnings.warn(f"The state of {member} in {path} can't be matched, so it starts afresh.", stacklevel=4)
            continue
        by_name = {names[index]: own for index, own in stored["state"].items()}
        for key in {key for own in by_name.values() for key in own}:
            values = {name: np.asarray(own[key]) for name, own in by_name.items() if key in own}
            spread = {name: np.broadcast_to(value, weights[name].shape) for name, value in values.items()}
            for name, value in _translate(spread, model.policy, data).items():
                is_scalar = not any(np.ndim(own) for own in values.values())
                states[ours].setdefault(name, {})[key] = (
                    np.array(value.max(), np.float32) if is_scalar else value.copy()
                )
    return states


def _translate(theirs: dict[str, Array], policy: Any, data: Mapping[str, Any]) -> dict[str, Array]:
    theirs = dict(theirs)
    for kind in ("weight", "bias"):
        if f"actor.log_std.{kind}" in theirs:  # SAC's two heads are one layer here
            theirs[f"actor.mu.{kind}"] = np.concatenate(
                [theirs[f"actor.mu.{kind}"], theirs.pop(f"actor.log_std.{kind}")]
            )
        if isinstance(policy.action_space, spaces.MultiBinary) and f"action_net.{kind}" in theirs:
            logit = theirs[f"action_net.{kind}"]  # of a 1; here 0 and 1 each have one
            theirs[f"action_net.{kind}"] = np.stack([np.zeros_like(logit), logit], 1).reshape(-1, *logit.shape[1:])
    ours = {new: value for name, value in theirs.items() if (new := _rename(name, policy)) is not None}
    _reorder_pixels(ours, policy, data)
    return ours


def _rename(name: str, policy: Any) -> str | None:
    """None for a second name of the same tensor."""
    if match := re.fullmatch(r"(?:(\w+)\.)?(pi_|vf_)?features_extractor\.(.*)", name):
        owner, role, rest = match.groups()
        if role == "pi_" or (role == "vf_" and policy.critic_encoder is None):
            return None
        holder = "" if owner is None else f"{owner}.net." if owner.endswith("_target") else f"{owner}."
        encoder = f"{holder}{'critic_' if role else ''}encoder"
        return f"{encoder}.{_in_encoder(rest, policy.get_submodule(encoder), policy)}"
    if hasattr(policy, "log_std"):
        rules = {
            r"mlp_extractor\.policy_net": "actor",
            r"mlp_extractor\.value_net": "critic",
            r"action_net": f"actor.{len(policy.actor) - 1}",
            r"value_net": f"critic.{len(policy.critic) - 1}",
            r"log_std": "log_std" if policy.sde is None else "sde.log_std",
            r"lstm_actor": "memory.rnn",
            r"lstm_critic": "critic_memory.rnn",
            r"critic": "critic_memory",
        }
    elif hasattr(policy, "log_ent_coef"):
        rules = {
            r"actor\.latent_pi": "actor.layers",
            r"actor\.mu(\.0)?": f"actor.layers.{len(policy.actor.layers) - 1}",
            r"actor\.log_std": "sde.log_std",
        }
    else:
        rules = {r"(actor|q_net)\.(?:mu|q_net)": r"\1.layers", r"(\w+_target)\.(?:mu|q_net)": r"\1.net.layers"}
    rules |= {r"critic\.qf": "critic.towers.", r"critic_target\.qf": "critic_target.net.towers."}
    for pattern, new in rules.items():
        if match := re.match(pattern, name):
            return match.expand(new) + name[match.end() :]
    return name


def _in_encoder(name: str, encoder: Any, policy: Any) -> str:
    if isinstance(encoder, UserEncoder):
        return f"extractor.{name}"
    match = re.fullmatch(r"(?:extractors\.(.*)\.)?(cnn|linear)\.(\d+)\.(\w+)", name)
    paths = [field.path for field in policy.inputs.features.fields]
    if match is None or (match[1] is not None and (match[1],) not in paths):
        return name
    part = 0 if match[1] is None else paths.index((match[1],))
    return f"parts.{part}.{int(match[3]) + (7 if match[2] == 'linear' else 0)}.{match[4]}"


def _reorder_pixels(ours: dict[str, Array], policy: Any, data: Mapping[str, Any]) -> None:
    """SB3 moves an image's channels to the front even where it then flattens them, as an MlpPolicy does."""
    (field, *others), stored = policy.inputs.features.fields, data["observation_space"].get("_shape")
    shape = field.leaf.shape
    moved = len(shape) == 3 and stored == [shape[2], *shape[:2]] and field.leaf.dtype == np.uint8 and np.argmin(shape)
    if others or field.is_image or not moved or policy._settings.features_extractor_class is not None:
        return
    order = np.arange(field.width).reshape(stored).transpose(1, 2, 0).ravel()
    recurrent = getattr(policy, "has_recurrent_state", False)
    first = (
        r"(.*\.rnn\.weight_ih_l0|critic_memory\.weight)"
        if recurrent
        else r"(actor|critic|.*\.layers|.*\.towers\.\d+)\.0\.weight"
    )
    for name in [name for name in ours if re.fullmatch(first, name)]:
        ours[name] = np.concatenate([ours[name][:, order], ours[name][:, field.width :]], axis=1)
