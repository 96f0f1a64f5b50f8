"""The views and columns that a user declares for a sampler, and how they go together with those of the actors."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from rollick import checks
from rollick.errors import ConfigError
from rollick.experience.layout import RESERVED, Column, Layout
from rollick.experience.views import Reader, View, history_for, named_views
from rollick.sampling.actors import Actor
from rollick.spaces.groups import AgentGroups


class Declarations:
    """A sampler's arguments `views`, `columns` and `info_keys`, checked.

    Attributes:
        views: The sampler's own views, by name.
        columns: The columns that the actor must return.
        info_keys: The keys of `info` to store. One without a default has None, and takes the form of its first value.
        known_columns: Those of `columns` and `info_keys` whose form is known before any step.
    """

    def __init__(
        self,
        views: Mapping[str, View] | None,
        columns: Mapping[str, Any] | None,
        info_keys: Sequence[str] | Mapping[str, Any],
    ) -> None:
        self.views = named_views("views", views)
        self.columns = _declared_columns("columns", columns)
        self.info_keys = _parse_info_keys(info_keys)
        uses = Counter([*self.views, *self.columns, *self.info_keys])
        for name in {*self.columns, *self.info_keys}:
            if name in RESERVED or name.startswith("_") or "/" in name or uses[name] > 1:
                raise ConfigError(f"The column name {name!r} is taken, starts with '_' or holds '/'. Use another.")
        with_defaults = {key: column for key, column in self.info_keys.items() if column is not None}
        self.known_columns = self.columns | with_defaults

    def require_readable(self, agent_groups: AgentGroups) -> None:
        """Raise a `ConfigError` if a view can't be read from the table of some group of agents."""
        for spec in agent_groups.groups:
            layout = Layout(spec, self.known_columns)
            for view in self.views.values():
                Reader(view, layout)

    def check_written(self, written: set[str]) -> None:
        """Raise a `ConfigError` if the columns that an actor writes clash with those declared, or lack one."""
        if clash := written & {*self.views, *self.info_keys}:
            raise ConfigError(f"The actor returns {sorted(clash)}, which is also a view or an info key. Rename one.")
        if missing := set(self.columns) - written:
            raise ConfigError(f"The columns {sorted(missing)} are declared, but the actor doesn't return them.")

    def views_with(self, actors: Sequence[Actor]) -> dict[str, View]:
        """The views that trajectories yield: the sampler's, and the actors' too.

        A name that means different things to two actors is left out. One that means something else to the sampler
        is a `ConfigError`.
        """
        of_actors: dict[str, View] = {}
        disputed = set()
        for actor in actors:
            for name, view in actor.views.items():
                if self.views.get(name, view) != view:
                    raise ConfigError(f"The sampler and the policy have different views named {name!r}. Rename one.")
                if of_actors.setdefault(name, view) != view:
                    disputed.add(name)
        return self.views | {name: view for name, view in of_actors.items() if name not in disputed}

    def history_with(self, actors: Sequence[Actor]) -> int:
        """How many earlier rows the views of the sampler and of the actors read."""
        of_actors = [view for actor in actors for view in actor.views.values()]
        return history_for([*self.views.values(), *of_actors])


def _declared_columns(name: str, values: object) -> dict[str, Column]:
    """A column for each initial value in the argument `name`."""
    return {key: Column.declared(key, value) for key, value in checks.mapping(name, values).items()}


def _parse_info_keys(keys: object) -> dict[str, Column | None]:
    if isinstance(keys, Mapping):
        return dict(_declared_columns("info_keys", keys))
    if not isinstance(keys, list | tuple) or not all(isinstance(key, str) for key in keys):
        raise checks.refuse("info_keys", keys, "a list of keys, or a dict from keys to defaults")
    return dict.fromkeys(keys)
