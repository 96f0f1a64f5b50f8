"""The tensors of an SB3 file, under Rollick's names and in its layout.

Throughout, `data` is the file's member of that name: SB3's settings, and descriptions of its spaces.
"""

import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import Tensor, nn

from rollick.errors import CheckpointError
from rollick.networks.actor_critic import ActorCritic
from rollick.networks.blueprint import NetArch
from rollick.networks.continuous import SquashedPolicy
from rollick.networks.encoders import UserEncoder
from rollick.networks.policy import Policy
from rollick.networks.q_policy import QuantileQPolicy
from rollick.networks.renorm import BatchRenorm
from rollick.networks.search_policy import SearchPolicy
from rollick.spaces.tree import Array

Weights = Mapping[str, Tensor]
"""A `state_dict` of SB3's."""

_BUFFERS = ("running_mean", "running_var", "num_batches_tracked", ".ra_mean", ".ra_var", ".steps")
_IN_BATCH_RENORM = {"scale": "weight", "ra_mean": "running_mean", "ra_var": "running_var"}
"""Rollick's names for the tensors in one of CrossQ's normalising layers, where they differ."""
_OPTIONAL_WEIGHTS = ("inputs.moments", "log_ent_coef")
"""Weights of a policy that an SB3 file may lack."""
OPTIMISERS = {
    "policy": ("policy.optimizer", ""),
    "q_net": ("policy.optimizer", "q_net."),
    "actor": ("actor.optimizer", "actor."),
    "critic": ("critic.optimizer", "critic."),
    "ent_coef": ("ent_coef_optimizer", "log_ent_coef"),
}
"""For each of a model's optimisers: the member of SB3's file that holds it, and how its parameters' names start."""
_NATURE_CNN_LAYERS = 7
"""The layers in `NatureCNN.cnn`. Rollick's encoder has those of `NatureCNN.linear` after them, in one sequence."""


def policy_name(weights: Weights, data: Mapping[str, Any]) -> str:
    """The name, such as "CnnPolicy", of the policy that has the networks of an SB3 file."""
    if "ARSLinearPolicy" in str(data["policy_class"].get("__init__")):
        return "LinearPolicy"
    space = data["observation_space"]
    has_convolutions = any("features_extractor.cnn." in name for name in weights)
    sees_pixels = space.get("dtype") == "uint8" and len(space.get("_shape") or ()) == 3
    extractor_class = data["policy_kwargs"].get("features_extractor_class", "torch_layers")
    has_users_extractor = "torch_layers" not in str(extractor_class)  # the module of SB3's own extractors
    if "dict" in space[":type:"]:
        encoder = "MultiInput"
    elif has_convolutions or (sees_pixels and has_users_extractor):  # which is given images as a CnnPolicy's is
        encoder = "Cnn"
    else:
        encoder = "Mlp"
    memory = "Lstm" if "lstm_actor.weight_ih_l0" in weights else ""
    return f"{encoder}{memory}Policy"


def net_arch(weights: Weights) -> NetArch:
    """The `net_arch` of an SB3 file. It is read from the tensors' shapes, since SB3's versions differ in defaults."""

    def widths(stack: str) -> list[int]:
        """The outputs of each linear layer in the `nn.Sequential` of this name."""
        return [
            len(value)
            for name, value in weights.items()
            if re.fullmatch(rf"{stack}\.\d+\.weight", name) and value.ndim == 2
        ]

    if "action_net.weight" in weights:  # PPO, A2C and TRPO
        return {"pi": widths("mlp_extractor.policy_net"), "vf": widths("mlp_extractor.value_net")}
    # The stacks that lose their last width here end with the output layer.
    if "action_net.0.weight" in weights:  # ARS
        return widths("action_net")[:-1]
    if widths("critic.qf0"):  # SAC and its kin have `latent_pi`, and TD3 and DDPG only `mu`
        return {"pi": widths("actor.latent_pi") or widths("actor.mu")[:-1], "qf": widths("critic.qf0")[:-1]}
    return (widths("q_net.q_net") or widths("quantile_net.quantile_net"))[:-1]


def fitted(path: Path, weights: Weights, policy: Policy, data: Mapping[str, Any]) -> dict[str, Array]:
    """The policy's own weights, with the file's in their place. Every tensor on either side must find its match."""
    own = policy.copy_of_weights()
    arrays = {name: tensor.detach().numpy() for name, tensor in weights.items()}
    found = _translate(arrays, policy, data)
    needed = {name for name, value in own.items() if value.size and name not in _OPTIONAL_WEIGHTS}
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
    return own | found


def optimisers(path: Path, members: Mapping[str, Any], model: Any, data: Mapping[str, Any]) -> dict[str, Any]:
    """The state of each of the model's optimisers, from the file's `members`. One that can't be matched is empty."""
    weights = members["policy"] | members["pytorch_variables"]
    states: dict[str, Any] = {}
    for ours in model.parts.learner.engine.optimisers:
        member, prefix = OPTIMISERS[ours]
        if ours == "q_net" and isinstance(model.policy, QuantileQPolicy):
            prefix = "quantile_net."
        names = _parameter_names(weights, prefix)
        stored = members.get(member)
        if isinstance(model.policy, SearchPolicy):  # sb3-contrib's ARS has no optimiser
            states[ours] = {}
        elif stored is None or sum(len(group["params"]) for group in stored["param_groups"]) != len(names):
            warnings.warn(f"The state of {member} in {path} can't be matched, so it starts afresh.", stacklevel=4)
            states[ours] = {}
        else:
            by_name = {names[index]: state for index, state in stored["state"].items()}
            states[ours] = _translate_optimiser(by_name, weights, model.policy, data)
    return states


def _parameter_names(weights: Weights, prefix: str) -> list[str]:
    """The names of the parameters that start with `prefix`, in the order in which an SB3 optimiser numbers them."""
    # That is the order of the state_dict, which lists a shared parameter under each of its names. The first counts.
    first_names: dict[int, str] = {}
    for name, tensor in weights.items():
        first_names.setdefault(tensor.data_ptr(), name)
    return [name for name in first_names.values() if name.startswith(prefix) and not name.endswith(_BUFFERS)]


def _translate_optimiser(
    theirs: Mapping[str, Mapping[str, Any]], weights: Weights, policy: Policy, data: Mapping[str, Any]
) -> dict[str, dict[str, Array]]:
    """An optimiser's state, by parameter and then by key such as "exp_avg", laid out like Rollick's weights."""
    ours: dict[str, dict[str, Array]] = {}
    for key in {key for state in theirs.values() for key in state}:
        values = {name: np.asarray(state[key]) for name, state in theirs.items() if key in state}
        # A scalar, such as the count of steps, goes through the translation in the shape of its parameter.
        is_scalar = all(value.ndim == 0 for value in values.values())
        shaped = {name: np.broadcast_to(value, weights[name].shape) for name, value in values.items()}
        for name, value in _translate(shaped, policy, data).items():
            state = ours.setdefault(name, {})
            state[key] = np.array(value.max(), np.float32) if is_scalar else value.copy()
    return ours


def _translate(theirs: Mapping[str, Array], policy: Policy, data: Mapping[str, Any]) -> dict[str, Array]:
    """Arrays that have the names and shapes of SB3's weights, with those of the policy's."""
    ours = {}
    for name, value in _with_our_heads(theirs, policy).items():
        our_name = _our_name(name, policy)
        if our_name is not None:
            ours[our_name] = value
    _reorder_pixels(ours, policy, data)
    return ours


def _with_our_heads(theirs: Mapping[str, Array], policy: Policy) -> dict[str, Array]:
    """SB3's arrays under its own names, with the output layers in the shapes that Rollick's have."""
    arrays = dict(theirs)
    for kind in ("weight", "bias"):
        if f"actor.log_std.{kind}" in arrays:  # SAC's two heads are one layer here
            log_std_head = arrays.pop(f"actor.log_std.{kind}")
            arrays[f"actor.mu.{kind}"] = np.concatenate([arrays[f"actor.mu.{kind}"], log_std_head])
        if isinstance(policy.action_space, spaces.MultiBinary) and f"action_net.{kind}" in arrays:
            # SB3 has a logit for the 1 of each bit. Here the 0 has one too, which comes first.
            of_ones = arrays[f"action_net.{kind}"]
            pairs = np.stack([np.zeros_like(of_ones), of_ones], axis=1)
            arrays[f"action_net.{kind}"] = pairs.reshape(-1, *of_ones.shape[1:])
    if isinstance(policy, QuantileQPolicy):
        last_layer = rf"quantile_net(_target)?\.quantile_net\.{len(policy.q_net.layers) - 1}\.(weight|bias)"
        n_options = policy.q_net.n_options
        for name, value in theirs.items():
            # SB3 has all options of one quantile side by side, and Rollick all quantiles of one option.
            if re.fullmatch(last_layer, name) and len(value) % n_options == 0:
                arrays[name] = value.reshape(-1, n_options, *value.shape[1:]).swapaxes(0, 1).reshape(value.shape)
    return arrays


def _our_name(name: str, policy: Policy) -> str | None:
    """The policy's name for one of SB3's weights, or None if `name` is only a second name of a shared tensor."""
    name = re.sub(r"^quantile_net(_target)?\.", r"q_net\1.", name)
    if match := re.fullmatch(r"(?:(\w+)\.)?(pi_|vf_)?features_extractor\.(.*)", name):
        network, role, inner_name = match.groups()
        if role == "pi_" or (role == "vf_" and policy.critic_encoder is None):
            return None
        encoder = _encoder_name(network, is_critics=role == "vf_")
        return f"{encoder}.{_name_in_encoder(inner_name, policy.get_submodule(encoder), policy)}"
    for pattern, replacement in _renaming_rules(policy).items():
        if match := re.match(pattern, name):
            layer, dot, kind = name[match.end() :].rpartition(".")
            return match.expand(replacement) + layer + dot + _IN_BATCH_RENORM.get(kind, kind)
    return name


def _renaming_rules(policy: Policy) -> dict[str, str]:
    """Patterns for the start of SB3's names outside encoders, each with its replacement. The first to match holds."""
    if isinstance(policy, ActorCritic):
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
    elif isinstance(policy, SearchPolicy):
        rules = {r"action_net": "actor"}
    elif isinstance(policy, SquashedPolicy):
        rules = {
            r"actor\.latent_pi": "actor.layers",
            r"actor\.mu(\.0)?": f"actor.layers.{len(policy.actor.layers) - 1}",
            r"actor\.log_std": "sde.log_std",
        }
    else:
        rules = {
            r"(actor|q_net)\.(?:mu|q_net|quantile_net)": r"\1.layers",
            r"(\w+_target)\.(?:mu|q_net|quantile_net)": r"\1.net.layers",
        }
    return rules | {r"critic\.qf": "critic.towers.", r"critic_target\.qf": "critic_target.net.towers."}


def _encoder_name(network: str | None, is_critics: bool) -> str:
    """The policy's name for the encoder of one of SB3's networks, such as "actor". With None it is the policy's own."""
    encoder = "critic_encoder" if is_critics else "encoder"
    if network is None:
        return encoder
    if network.endswith("_target"):
        return f"{network}.net.{encoder}"
    return f"{network}.{encoder}"


def _name_in_encoder(name: str, encoder: nn.Module, policy: Policy) -> str:
    """The name within `encoder` of the weight that has this `name` within SB3's features extractor."""
    if isinstance(encoder, UserEncoder):
        return f"extractor.{name}"
    match = re.fullmatch(r"(?:extractors\.(.*)\.)?(cnn|linear)\.(\d+)\.(\w+)", name)
    if match is None:
        return name
    observation_key, stack, layer, kind = match.groups()
    part = 0
    if observation_key is not None:
        paths = [field.path for field in policy.inputs.features.fields]
        if (observation_key,) not in paths:
            return name
        part = paths.index((observation_key,))
    first_layer = _NATURE_CNN_LAYERS if stack == "linear" else 0
    return f"parts.{part}.{first_layer + int(layer)}.{kind}"


def _reorder_pixels(ours: dict[str, Array], policy: Policy, data: Mapping[str, Any]) -> None:
    """Reorder the inputs of the first layers, in place, if they take a flattened image whose axes SB3 had moved.

    SB3 moves an image's channels to the front even where it then flattens them, as an MlpPolicy does.
    """
    field, *other_fields = policy.inputs.features.fields
    has_users_encoder = any(isinstance(module, UserEncoder) for module in policy.modules())
    if other_fields or field.is_image or has_users_encoder:
        return
    shape = field.leaf.shape
    if len(shape) != 3 or field.leaf.dtype != np.uint8:
        return
    height, width, channels = shape
    their_shape = data["observation_space"].get("_shape")
    looked_channels_first = np.argmin(shape) == 0  # SB3 then moves nothing
    if looked_channels_first or their_shape != [channels, height, width]:
        return

    order = np.arange(field.width).reshape(their_shape).transpose(1, 2, 0).ravel()
    if isinstance(policy, ActorCritic) and policy.has_recurrent_state:
        first_layers = r"(.*\.rnn\.weight_ih_l0|critic_memory\.weight)"
    else:
        first_layers = r"(actor|critic|.*\.layers|.*\.towers\.\d+)\.0\.weight"
    for name, module in policy.named_modules():
        if isinstance(module, BatchRenorm) and name.endswith(".0"):  # then the first linear layer is the one after it
            first_layers += rf"|{re.escape(name.removesuffix('0'))}(0\.(bias|running_\w+)|1\.weight)"
    for name, weight in list(ours.items()):
        if re.fullmatch(first_layers, name):
            of_actions = weight[..., field.width :]  # only a critic of state and action has these
            ours[name] = np.concatenate([weight[..., order], of_actions], axis=-1)
