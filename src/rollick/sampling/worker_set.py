"""The life of a sampler's workers: choosing their backend, starting it, and closing it."""

import itertools
import math
import weakref
from dataclasses import replace

from rollick.sampling.actor_set import ActorSet
from rollick.sampling.auto import Choice, Probe, choose_from_arguments
from rollick.sampling.backends.base import Backend
from rollick.sampling.backends.registry import BACKENDS
from rollick.sampling.worker import Assignment
from rollick.spaces.groups import AgentGroups


class WorkerSet:
    """Owns a sampler's backend, and closes it at the latest when it is collected or the interpreter exits.

    Where `backend="auto"` must see the actors to choose, the workers start only in `choose` or `fall_back_to_inline`.
    Until then a `Probe` stands in for them.

    Attributes:
        name: The name of the backend, or "auto" while the choice is open.
        reason: Why it is that backend.
        n_workers: How many workers there are. While the choice is open, the user's argument.
        agent_groups: The agents of all the environments.
    """

    agent_groups: AgentGroups

    def __init__(self, whole: Assignment, name: str, n_workers: int | None) -> None:
        """`whole` is the assignment that a lone worker would have."""
        self.name = name
        self.reason = "it was asked for"
        self.n_workers = n_workers
        self._whole = whole
        self._probe: Probe | None = None
        self._open: list[Backend] = []  # at most one, in a list that the finalizer can hold without holding us
        self._finalizer = weakref.finalize(self, _close_all, self._open)
        if name == "auto":
            self.name, self.reason = choose_from_arguments(whole, n_workers) or (self.name, self.reason)
        try:
            if self.name == "auto":
                self._probe = Probe(whole)
                self._adopt(self._probe.backend, n_envs=whole.total)
            else:
                n_workers = n_workers or BACKENDS[self.name].default_workers(whole.total)
                self._start(Choice(self.name, n_workers, self.reason))
        except BaseException as error:
            self.abort(error)
            raise

    @property
    def backend(self) -> Backend:
        """The backend that is running. While the choice is open, that is the probe's."""
        return self._open[-1]

    @property
    def is_undecided(self) -> bool:
        """Whether the backend is still to be chosen."""
        return self._probe is not None

    @property
    def is_closed(self) -> bool:
        """Whether the workers were closed, aborted or disowned."""
        return not self._finalizer.alive

    def choose(self, actor_set: ActorSet, steps_per_bound: float, expected_steps: float, central: bool) -> None:
        """Start the backend that suits these actors. The other arguments are those of `Probe.choose`."""
        assert self._probe is not None
        self._replace_probe(self._probe.choose(actor_set, self.n_workers, steps_per_bound, expected_steps, central))

    def fall_back_to_inline(self, reason: str) -> None:
        """End an open choice by starting the workers in this thread."""
        self._replace_probe(Choice("inline", self.n_workers or 1, reason))

    def _replace_probe(self, choice: Choice) -> None:
        self._probe = None
        self._open.pop().close()
        self._start(choice)

    def _start(self, choice: Choice) -> None:
        self.name, self.n_workers, self.reason = choice
        self._adopt(BACKENDS[choice.backend](_share_out(self._whole, choice.n_workers)))

    def _adopt(self, backend: Backend, n_envs: int | None = None) -> None:
        """Take charge of a backend, and check that its workers have the same agents and spaces.

        `n_envs` is needed for a probe, which has fewer environments than it stands for.
        """
        self._open.append(backend)
        if n_envs is None:
            n_envs = sum(agent_groups.n_envs for agent_groups in backend.worker_groups)
        of_first_worker = backend.worker_groups[0]
        self.agent_groups = AgentGroups(n_envs, of_first_worker.specs)
        for agent_groups, first_env in zip(backend.worker_groups, backend.first_envs, strict=True):
            of_first_worker.require(agent_groups, f"Environment {first_env}")

    def close(self) -> None:
        """Stop the workers, and raise any failure in doing so."""
        self._probe = None
        self._finalizer()

    def abort(self, error: BaseException) -> None:
        """Stop the workers because of `error`, and note on it any failure in doing so."""
        self._probe = None
        if self._finalizer.detach():
            _close_all(self._open, error)

    def disown(self) -> None:
        """Never stop the workers from this process."""
        self._finalizer.detach()


def _share_out(whole: Assignment, n_workers: int) -> list[Assignment]:
    """Each worker's assignment. They hold runs of consecutive environments, as even in length as can be."""
    edges = [math.ceil(whole.total * worker / n_workers) for worker in range(n_workers + 1)]
    return [
        replace(whole, factories=whole.factories[first:stop], first=first) for first, stop in itertools.pairwise(edges)
    ]


def _close_all(backends: list[Backend], after: BaseException | None = None) -> None:
    while backends:
        backends.pop().close(after)
