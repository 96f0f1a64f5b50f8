"""A model's settings as its attributes. Descriptors do it, since `__getattr__` would slow every other access."""

from dataclasses import replace
from typing import Any

from rollick.errors import ConfigError

_OF_SAMPLER = ("n_envs", "backend", "n_workers")
_BUILT = ("policy", "_predictor", "observation_space", "action_space")


class _Setting:
    """For a setting such as "auto", it tells what came of that, once it is known."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, model: Any, owner: type) -> Any:
        if model is None:
            return self
        if self._name in _OF_SAMPLER and model._sampler is not None:
            return getattr(model._sampler, self._name)
        known = vars(model)
        if self._name == "engine" and "policy" in known:
            return model._settled_runner().engine
        value = known[self._name] if self._name in known else getattr(model._settings, self._name)
        if model._step is not None and self._name not in known:
            model._step.note_setting(self._name, value)
        return value

    def __set__(self, model: Any, value: Any) -> None:
        name, field = self._name, model._settings.fields().get(self._name)
        if field is None or not field.metadata["live"]:
            raise ConfigError(f"{name} is fixed once a model is made. Pass it to the constructor, or to load.")
        if model._step is not None:
            model._step.note_assignment(name)
        setattr(model._settings, name, getattr(replace(model._settings, **{name: value}), name))


class _NoSpacesError(ConfigError, AttributeError):
    pass


class _Unbuilt:
    """Stands in until the model has set the attribute itself."""

    def __init__(self, name: str) -> None:
        self._name = name.strip("_")

    def __get__(self, model: Any, owner: type) -> Any:
        if model is None:
            return self
        raise _NoSpacesError(f"The model has no {self._name} before it has an environment. Give it env=...")


def expose(algorithm: Any) -> None:
    if "settings_class" in vars(algorithm):
        for name in algorithm.settings_class.fields():
            setattr(algorithm, name, _Setting(name))
        for name in _BUILT:
            setattr(algorithm, name, _Unbuilt(name))
