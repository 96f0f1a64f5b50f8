"""The life of a sampler's workers: starting their backend, changing it, and closing it."""

import itertools
import math
import warnings
import weakref
from dataclasses import replace
from typing import NamedTuple

from rollick.errors import RollickError
from rollick.sampling.backends.base import Backend
from rollick.sampling.backends.registry import BACKENDS
from rollick.sampling.worker import Assignment
from rollick.spaces.groups import AgentGroups


class Choice(NamedTuple):
    """The name of a backend, its number of workers, and the reason in words for the user."""

    backend: str
    n_workers: int
    reason: str


class WorkerSet:
    """Owns a sampler's backend, and closes it at the latest when it is collected or the interpreter exits.

    Attributes:
        whole: The assignment that a lone worker would have.
        choice: The backend in use, and why.
        backend: That backend.
        agent_groups: The agents of all the environments.
    """

    def __init__(self, whole: Assignment, choice: Choice) -> None:
        self.whole = whole
        self.choice = choice
        self._open: list[Backend] = []  # in a list that the finalizer can hold without holding us
        self._finalizer = weakref.finalize(self, _close_all, self._open)
        try:
            self.backend = self.start(choice)
            self._settle_compiling()
        except BaseException as error:
            self.abort(error)
            raise
        n_envs = sum(agent_groups.n_envs for agent_groups in self.backend.worker_groups)
        self.agent_groups = AgentGroups(n_envs, self.backend.worker_groups[0].specs)

    def _settle_compiling(self) -> None:
        """Tell the user what came of `compile_env`. After one worker's refusal, all run in Python, now and later."""
        compilations = self.backend.compilations
        refusals = [compilation.refusal for compilation in compilations if compilation.refusal is not None]
        if refusals:
            self.whole = replace(self.whole, options=replace(self.whole.options, compile_env=False))
            if len(refusals) < len(compilations):  # or else the last bits would depend on the number of workers
                self.keep_only(None)
                self.backend = self.start(self.choice)
            warnings.warn(f"With compile_env='auto', the environment runs in Python. {refusals[0]}", stacklevel=2)
            return
        left_out = list(dict.fromkeys(name for compilation in compilations for name in compilation.left_out))
        if left_out:
            has_keys = any(name.startswith("the key") for name in left_out)
            advice = " To keep a key of info, name it in info_keys." if has_keys else ""
            warnings.warn(
                f"The compiled environment leaves out what nothing in training reads: {'; '.join(left_out)}.{advice}",
                stacklevel=2,
            )

    @property
    def is_compiled(self) -> bool:
        """Whether the environments were compiled."""
        return bool(self.whole.options.compile_env)

    @property
    def is_closed(self) -> bool:
        """Whether the workers were closed, aborted or disowned."""
        return not self._finalizer.alive

    def start(self, choice: Choice) -> Backend:
        """Start workers with new environments, and check that they all have the same agents and spaces."""
        backend = BACKENDS[choice.backend](_share_out(self.whole, choice.n_workers))
        self._open.append(backend)
        for agent_groups, first_env in zip(backend.worker_groups, backend.first_envs, strict=True):
            backend.worker_groups[0].require(agent_groups, f"Environment {first_env}")
        return backend

    def keep_only(self, backend: Backend | None, after: BaseException | None = None) -> None:
        """Stop all other backends that were started. A failure is raised, or noted on the error `after`."""
        for other in list(self._open):
            if other is not backend:
                self._open.remove(other)
                other.close(after)

    def use(self, backend: Backend, choice: Choice) -> None:
        """Go on with a backend that `start` made for `choice`, and stop the last."""
        self.backend = backend
        self.choice = choice
        self.keep_only(backend)

    def require_own(self) -> None:
        """Refuse a forked child the use of its parent's workers."""
        if self.backend.is_inherited():
            raise RollickError(
                f"This process was forked from the one that started the {self.choice.backend} workers, and those "
                "still belong to that one. Make the model or the sampler in this process, or call the model's close() "
                "here first: that leaves the parent's workers alone, and the next learn starts new ones."
            )

    def close(self) -> None:
        """Stop the workers, and raise any failure in doing so."""
        self._finalizer()

    def abort(self, error: BaseException) -> None:
        """Stop the workers because of `error`, and note on it any failure in doing so."""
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
        backend = backends.pop()
        if not backend.is_inherited():
            backend.close(after)
