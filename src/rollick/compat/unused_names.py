"""The attributes and methods of SB3's models that have no effect here, so that assigning or overriding one warns."""

import warnings
import weakref
from collections.abc import Mapping
from typing import Any

_LOSS = "Override loss or train_step, or use a rollick.Callback."
_COLLECTING = "Use a rollick.Callback, whose on_rollout_end may edit the rollout, or a wrapper of the environment."
_STARTING = "Override build to add networks, or use a rollick.Callback's on_training_start."
_RATE = "Assign learning_rate, which may be a schedule."
_SAVING = "A saved agent holds all of model.policy and its optimisers. Override save and load for more."
_NETWORK = "The networks are in model.policy. Change them there, or call set_parameters."
_COUNTER = "The counters that can be assigned are num_timesteps and num_updates."
_EPISODES = "To start fresh episodes, call set_env."
_STATISTICS = "The logged means cover the last stats_window_size episodes, and a rollick.Callback sees each."
_POLICY = "Pass the policy to the constructor."
_TARGETS = "Target networks follow all of their network's buffers."

_OF_EVERY_MODEL = {
    "train": _LOSS,
    **dict.fromkeys(("collect_rollouts", "_wrap_env"), _COLLECTING),
    **dict.fromkeys(("_setup_model", "_setup_learn", "_init_callback", "_create_aliases"), _STARTING),
    **dict.fromkeys(("_setup_lr_schedule", "_update_learning_rate"), _RATE),
    **dict.fromkeys(("_get_torch_save_params", "_excluded_save_params"), _SAVING),
    **dict.fromkeys(("policy_class", "policy_aliases", "_get_policy_from_name"), _POLICY),
    **dict.fromkeys(("_last_obs", "_last_original_obs", "_last_episode_starts"), _EPISODES),
    **dict.fromkeys(("ep_info_buffer", "ep_success_buffer", "_update_info_buffer", "_stats_window_size"), _STATISTICS),
    **dict.fromkeys(("_n_updates", "_episode_num", "_num_timesteps_at_start", "start_time"), _COUNTER),
    **dict.fromkeys(
        ("_total_timesteps", "_current_progress_remaining", "_update_current_progress_remaining"),
        "Progress follows from num_timesteps and the arguments of learn.",
    ),
    **dict.fromkeys(("observation_space", "action_space"), "The networks keep the spaces that they were made for."),
    **dict.fromkeys(("_logger", "_custom_logger"), "Call set_logger."),
    "_vec_normalize_env": "Call set_env with the VecNormalize.",
    "_dump_logs": "Record values in a callback, with model.logger.record.",
}
_OF_ON_POLICY = {
    **dict.fromkeys(("rollout_buffer", "rollout_buffer_class", "rollout_buffer_kwargs"), _COLLECTING),
    "_last_lstm_states": _EPISODES,
    "_maybe_recommend_cpu": "Pass device= to the constructor.",
}
_OF_OFF_POLICY = {
    **dict.fromkeys(("_sample_action", "_store_transition", "_on_step"), _COLLECTING),
    "optimize_memory_usage": "Each observation is always stored once.",
    "_convert_train_freq": "Pass train_freq= to the constructor, or to load.",
}
_OF_TD3 = {
    **dict.fromkeys(("actor", "actor_target", "critic", "critic_target"), _NETWORK),
    **{f"{network}_batch_norm_stats{end}": _TARGETS for network in ("actor", "critic") for end in ("", "_target")},
}
_OF_DQN = {
    **dict.fromkeys(("q_net", "q_net_target"), _NETWORK),
    **dict.fromkeys(("batch_norm_stats", "batch_norm_stats_target"), _TARGETS),
    "exploration_schedule": "Assign exploration_initial_eps, exploration_final_eps and exploration_fraction.",
    "_n_calls": _COUNTER,
}
_OF_SAC = {
    **dict.fromkeys(("actor", "critic", "critic_target", "log_ent_coef"), _NETWORK),
    **dict.fromkeys(("batch_norm_stats", "batch_norm_stats_target"), _TARGETS),
    **dict.fromkeys(("ent_coef_optimizer", "ent_coef_tensor"), "Pass ent_coef= to the constructor, or to load."),
}
_BY_ALGORITHM = {
    "TRPO": dict.fromkeys(("_compute_actor_grad", "hessian_vector_product"), "Change the settings of the search."),
    "ARS": {
        **dict.fromkeys(("evaluate_candidates", "_do_one_update"), _LOSS),
        "weights": _NETWORK,
        "delta_std_schedule": "Assign delta_std, which may be a schedule.",
        "pop_size": "Assign n_delta, which is half of it.",
    },
    "DQN": _OF_DQN,
    "Rainbow": _OF_DQN,
    "QRDQN": _OF_DQN | dict.fromkeys(("quantile_net", "quantile_net_target"), _NETWORK),
    "SAC": _OF_SAC,
    "TQC": _OF_SAC,
    "CrossQ": _OF_SAC,
    "TD3": _OF_TD3,
    "DDPG": _OF_TD3,
}

_CALLED_BY_SB3_ALONE = {
    "dump_logs": ("learn", "Record values in a callback, with model.logger.record."),
    "get_parameters": ("save", _SAVING),
    "set_parameters": ("load", _SAVING),
    "set_random_seed": ("the constructor", "Call it yourself."),
}
"""Methods that a model has here too. Each has what calls it in SB3 and doesn't here, and the advice."""


def _why_unused(model_class: Any, name: str) -> str | None:
    """The end of a warning, if a member with this name does something in SB3's model and not in `model_class`."""
    if name in model_class.settings_class.fields():
        return None
    if name in _CALLED_BY_SB3_ALONE:
        caller, advice = _CALLED_BY_SB3_ALONE[name]
        return f"is not called by {caller}, as it would be in Stable-Baselines3. {advice}"
    if name == "predict" and model_class.uses_replay:
        return "doesn't choose the actions in training, as it would in Stable-Baselines3. Wrap the environment."
    of_family = _OF_OFF_POLICY if model_class.uses_replay else _OF_ON_POLICY
    of_algorithm: Mapping[str, str] = _BY_ALGORITHM.get(getattr(model_class, "name_in_files", ""), {})
    for names in (_OF_EVERY_MODEL, of_family, of_algorithm):
        if name in names:
            return f"is a name of Stable-Baselines3's that Rollick never uses, so it changes nothing. {names[name]}"
    return None


def warn_if_unused(model_class: type, name: str, stacklevel: int = 3) -> None:
    """Warn of a member that has no effect, by default at the line that led to the method which calls this."""
    reason = _why_unused(model_class, name)
    if reason is not None:
        warnings.warn(f"{model_class.__name__}.{name} {reason}", stacklevel=stacklevel)


_CHECKED: weakref.WeakKeyDictionary[type, dict[str, int]] = weakref.WeakKeyDictionary()
"""For each class, the id of each member as of its last check."""


def accept_members(model_class: type) -> None:
    """Take the present members of one of Rollick's own classes, and of its bases, as being in use."""
    for owner in model_class.__mro__:
        _CHECKED.setdefault(owner, _member_ids(owner))


def warn_of_new_members(model_class: type, stacklevel: int) -> None:
    """Warn of unused names among the members that a class or its bases have gained since the last check."""
    new_names: set[str] = set()
    for owner in model_class.__mro__:
        members = _member_ids(owner)
        new_names.update(name for name, _ in members.items() - _CHECKED.get(owner, {}).items())
        _CHECKED[owner] = members
    for name in sorted(new_names):
        warn_if_unused(model_class, name, stacklevel + 2)


def _member_ids(owner: type) -> dict[str, int]:
    return {name: id(member) for name, member in vars(owner).items()}
