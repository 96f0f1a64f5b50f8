"""The model of SB3 or sb3-contrib that matches a set of Rollick's settings."""

import importlib

import numpy as np


def sb3_class(algorithm, policy="MlpPolicy"):
    """The class for one of Rollick's algorithms, by name. None if neither library has it."""
    name = "RecurrentPPO" if "Lstm" in policy else algorithm
    library = importlib.import_module("stable_baselines3")
    if not hasattr(library, name):
        library = importlib.import_module("sb3_contrib")
    return getattr(library, name, None)


def sb3_model(algorithm, policy, env, seed, settings):
    """A model on the vector environment `env`. What Rollick takes as plain settings becomes SB3's objects."""
    import stable_baselines3
    from stable_baselines3.common import noise, vec_env

    settings = dict(settings)
    if normalize := settings.pop("normalize", False):
        env = vec_env.VecNormalize(
            env, norm_obs=normalize != "reward", norm_reward=normalize != "obs", gamma=settings.get("gamma", 0.99)
        )
    if noise_type := settings.pop("noise_type", None):
        kinds = {"normal": noise.NormalActionNoise, "ornstein-uhlenbeck": noise.OrnsteinUhlenbeckActionNoise}
        zeros = np.zeros(env.action_space.shape)
        settings["action_noise"] = kinds[noise_type](zeros, zeros + settings.pop("noise_std"))
    if "replay_buffer_class" in settings:
        settings["replay_buffer_class"] = getattr(stable_baselines3, settings["replay_buffer_class"])
    return sb3_class(algorithm, policy)(policy, env, seed=seed, device="cpu", **settings)


def raw_predict(model):
    """An SB3 model's `predict` for observations as the environment gives them, as Rollick's takes them."""
    normaliser = model.get_vec_normalize_env()
    if normaliser is None:
        return model.predict
    return lambda obs, *rest, **options: model.predict(normaliser.normalize_obs(obs), *rest, **options)
