"""The actor of a policy, as far as it needs no torch. That is all of it on the fused engine."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rollick.experience.features import Features
from rollick.experience.layout import Column, Layout
from rollick.experience.table import Table
from rollick.experience.views import View
from rollick.kernels import acting, dense
from rollick.kernels.binding import bind
from rollick.kernels.heads import ABSENT, Head
from rollick.kernels.memory import F32, TYPE_CODES, aligned
from rollick.kernels.recall import Tower, blank_memory
from rollick.sampling.actors import Acting, Actor
from rollick.spaces.spec import Spec
from rollick.spaces.tree import Array


@dataclass(eq=False)
class Conduct:
    """How a policy's outputs become stored actions. The policy and its actors share this object."""

    spec: Spec
    columns: dict[str, Column]
    views: dict[str, View]
    knobs: Array
    squashed: bool = False
    action_noise: Array | None = None  # as in `Head`

    def count_update(self) -> None:
        self.knobs[acting.POLICY_VERSION] = self.knobs.item(acting.POLICY_VERSION) + 1

    def head(self, layout: Layout) -> Head:
        if self in layout.plans:
            return layout.plans[self]  # type: ignore[no-any-return]
        action, choices, first = self.spec.action, [], 0
        reals: list[tuple[int, ...]] = []
        at = {name: layout.offsets[name][0] for name in self.columns}
        for leaf, offset in zip(action.tree.leaves, layout.offsets["action"], strict=True):
            code, size = TYPE_CODES[leaf.dtype], leaf.dtype.itemsize
            for i, (start, n) in enumerate(leaf.categories()):
                choices.append((first, n, offset + i * size, code, start))
                first += n
            for i in range(0 if leaf.categories() else leaf.size):
                own = (offset + i * size, code)
                reals.append((*own, *((at["draw"] + 4 * len(reals), F32) if "draw" in at else own)))
        head = layout.plans[self] = Head(
            np.array(choices, np.int64).reshape(-1, 5),
            np.array(reals, np.int64).reshape(-1, 4),
            np.array([action.low, action.high]),
            np.zeros((5, 0)) if self.action_noise is None else self.action_noise,
            layout.offsets["mask"][0] if layout.spec.masked else ABSENT,
            at.get("log_prob", ABSENT),
            at.get("value", ABSENT),
            at.get("noise", ABSENT),
            self.squashed,
        )
        return head


class PolicyActor(Actor):
    def __init__(self, conduct: Conduct, greedy: bool) -> None:
        self.conduct, self.greedy = conduct, greedy
        self.spec, self.columns, self.views = conduct.spec, conduct.columns, conduct.views


class Stack(NamedTuple):
    """Where a tower's dense layers lie among the weights, and any recurrent ones before them."""

    layers: Array
    recurrent: Array | None = None
    column: str = ""  # that holds their state
    offset: int = 0  # of the state in that column, in bytes
    trained: bool = True

    def tower(self, layout: Layout, rows: int) -> Tower:
        """With room for that many rows at a time."""
        work = dense.workspace(self.layers, copies=1, rows=rows)[0]
        if self.recurrent is None:
            return Tower(self.layers, None, work)
        state_at = layout.offsets[self.column][0] + self.offset
        return Tower(self.layers, blank_memory(self.recurrent, state_at, self.trained, rows), work)


class Network(NamedTuple):
    """What `kernels.acting.act` needs of a policy's weights."""

    weights: Array
    actor: Stack
    critic: Stack | None = None
    log_std_at: int = 0
    critic_at: int = 0


class FusedActor(PolicyActor):
    def __init__(self, conduct: Conduct, greedy: bool, features: Features, network: Network) -> None:
        super().__init__(conduct, greedy)
        self.features, self.network = features, network

    def __copy__(self) -> "FusedActor":
        """Unlike a pickle, it shares the weights."""
        return FusedActor(self.conduct, self.greedy, self.features, self.network)

    def __getstate__(self) -> dict[str, Any]:
        """Workers need no critics and no target networks, which lie behind the actor."""
        net = self.network
        last = (net.critic or net.actor).layers[-1]
        end = int(last[3] + last[1])
        return vars(self) | {"network": net._replace(weights=np.ascontiguousarray(net.weights[:, : end + -end % 16]))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        weights = aligned(*self.network.weights.shape)
        weights[:] = self.network.weights
        self.network = self.network._replace(weights=weights)

    def bind(self, table: Table, views: Mapping[str, View], written: set[str]) -> Acting:
        layout, net, most = table.layout, self.network, min(len(table.records), dense.BLOCK)
        actor = net.actor.tower(layout, most)
        critic = net.critic.tower(layout, most) if net.critic else actor._replace(layers=actor.layers[:0])
        performer = acting.Performer(
            table.records, self.greedy, self.conduct.knobs, self.conduct.head(layout), self.features.encoding(layout),
            net.weights, actor, critic, net.log_std_at,
        )  # fmt: skip
        return bind(acting.act, performer, table.cursors)

    def prepare(self, table: Table) -> None:
        self.bind(table, {}, set())
