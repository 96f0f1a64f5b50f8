"""A model's weights and optimiser states in the nested dicts of SB3's `get_parameters` and `set_parameters`."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollick.compat.policies import EXTRACTOR_INPUTS
from rollick.compat.weights import OPTIMISERS
from rollick.errors import CheckpointError, ConfigError, suggest
from rollick.files import archive
from rollick.learning.policy_state import Weights
from rollick.learning.state import Stateful, StateGroup
from rollick.networks.policy import Policy
from rollick.persistence.agents import read_encoded_agent
from rollick.persistence.values import CODEC
from rollick.training.parts import ModelParts

Parameters = dict[str, dict[str, Any]]
"""Under "policy" a `state_dict`. Under each optimiser's name, a dict whose "state" has entries by parameter name."""

_POLICY = "policy"


class _MisfitError(ConfigError, RuntimeError):
    """Parameters don't fit the model. For that, SB3 raises a `ValueError` or a `RuntimeError`."""


def parameters_of(parts: ModelParts) -> Parameters:
    """The policy's own tensors, and copies of the optimisers' states."""
    parameters: Parameters = {_POLICY: parts.learner.policy.state_dict()}
    for name, optimiser in _optimisers(parts).items():
        state = optimiser.state_dict()
        parameters[name] = {"state": {key: _as_tensors(entries) for key, entries in state.items()}}
    return parameters


def read_parameters(parts: ModelParts, given: archive.Given) -> Parameters:
    """The parameters in a saved agent or a checkpoint, for the model that has these `parts`."""
    place = archive.source(given)
    file = archive.name_of(place)
    agent, arrays = read_encoded_agent(place)
    with archive.reporting_damage(file):
        state = CODEC.decode(agent["state"], arrays)
        identity = CODEC.decode(agent["identity"], arrays)
        stored_inputs = identity["settings"]["policy_kwargs"].get(EXTRACTOR_INPUTS)
        optimisers = {_optimiser_name(group): {"state": stored} for group, stored in state["optimisers"].items()}
    own_inputs = parts.settings.policy_kwargs.get(EXTRACTOR_INPUTS)
    if (stored_inputs == "sb3") != (own_inputs == "sb3"):
        raise CheckpointError(
            f"The weights in {file} were learnt with other spaces or axes than this model's extractor gets. Make the "
            f"model with {EXTRACTOR_INPUTS!r}: {stored_inputs or 'rollick'!r} in policy_kwargs, or use load."
        )
    return {_POLICY: state["weights"], **optimisers}


def assign_parameters(parts: ModelParts, parameters: Mapping[str, Any], exact_match: bool) -> None:
    """Copy `parameters` into a model. If any don't fit, the model stays as it was."""
    policy = parts.learner.policy
    targets: dict[str, Stateful] = {_POLICY: Weights(policy), **_optimisers(parts)}
    for name, value in parameters.items():
        if name not in targets:
            raise _MisfitError(f"The model has no parameters named {name!r}. {suggest(name, targets)}")
        if not isinstance(value, Mapping):
            raise _MisfitError(f"The parameters named {name!r} must be a dict, as get_parameters gives them.")
    if exact_match and (lacking := sorted(targets.keys() - parameters.keys())):
        raise _MisfitError(f"The parameters lack {lacking}. To leave those as they are, pass exact_match=False.")

    changed = StateGroup({name: targets[name] for name in parameters})
    states = {name: _optimiser_state(policy, name, value) for name, value in parameters.items() if name != _POLICY}
    if _POLICY in parameters:
        states[_POLICY] = _weights(policy, parameters[_POLICY], exact_match)
    before = changed.state_dict()
    try:
        changed.load_state_dict(states)
        parts.source.check_restored()
    except (RuntimeError, ValueError, LookupError, TypeError, AttributeError) as error:
        changed.load_state_dict(before)
        raise _MisfitError(f"The parameters don't fit the model: {type(error).__name__}: {error}") from error


def _weights(policy: Policy, given: Mapping[str, Any], exact_match: bool) -> dict[str, Any]:
    """All of the policy's weights in NumPy, with the `given` ones in their place."""
    own = policy.state_dict(keep_vars=True)
    unknown = [name for name in given if name not in own]
    lacking = [name for name in own if name not in given]
    if exact_match and (unknown or lacking):
        raise _MisfitError(
            f"The policy's weights don't match: the model has no {unknown!r:.200}, and the parameters lack "
            f"{lacking!r:.200}. For a part of them, pass exact_match=False. For SB3's own weights, use from_sb3."
        )
    if unknown:
        warnings.warn(f"set_parameters leaves out {unknown!r:.200}, which the policy doesn't have.", stacklevel=4)

    # A module that two networks share has two names, and one of them is enough to set it.
    by_tensor = {}
    for name in own.keys() & given.keys():
        array = _as_array(given[name])
        if array.shape != own[name].shape:
            raise _MisfitError(f"{name} has the shape {array.shape}, and in the model {tuple(own[name].shape)}.")
        if array.dtype.kind not in "biuf" or np.isnan(array).any():
            raise _MisfitError(f"{name} holds NaN, or something other than numbers.")
        by_tensor[own[name]] = array
    present = policy.copy_of_weights()
    return {
        name: _as_array(given[name]) if name in given else by_tensor.get(tensor, present[name])
        for name, tensor in own.items()
    }


def _optimiser_state(policy: Policy, name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """One optimiser's entry of the parameters, in the form that the optimiser loads."""
    state = given.get("state")
    known = dict(policy.named_parameters())
    if set(given) != {"state"} or not isinstance(state, Mapping) or not state.keys() <= known.keys():
        raise _MisfitError(
            f"{name!r} must be as get_parameters gives it: only a 'state', by the names of this policy's parameters."
        )
    return {
        parameter: {key: _as_array(value) if isinstance(value, Tensor) else value for key, value in entries.items()}
        for parameter, entries in state.items()
    }


def _optimisers(parts: ModelParts) -> dict[str, Stateful]:
    """The model's optimisers, by SB3's names for them."""
    return {_optimiser_name(group): optimiser for group, optimiser in parts.learner.engine.optimisers.items()}


def _optimiser_name(group: str) -> str:
    if group not in OPTIMISERS:  # a group of the user's
        return f"{group}.optimizer"
    name, _ = OPTIMISERS[group]
    return name


def _as_array(value: object) -> Any:
    return np.array(value.detach().cpu().numpy() if isinstance(value, Tensor) else value)


def _as_tensors(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {key: torch.from_numpy(value) if isinstance(value, np.ndarray) else value for key, value in entries.items()}
