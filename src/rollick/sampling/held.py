"""Keeping the Python objects of compiled environments up to date where the script can reach them directly."""

import warnings
from collections.abc import Iterable

from rollick.envs.source import is_env, is_gymnasiums_own
from rollick.sampling.backends.local import LocalBackend
from rollick.sampling.fingerprints import parts_of
from rollick.sampling.instances import SharedInstances
from rollick.sampling.ties import ScriptValues, is_editable
from rollick.sampling.worker_set import WorkerSet

# So many short jobs in a row earn a warning. A short one has up to so many steps for each environment that is fetched.
_TELLING_JOBS = 200
_FEW_STEPS = 64


class HeldEnvs:
    """Fetches the state of a sampler's compiled environments for the script. For any others it does nothing.

    A fetch takes as long as hundreds of compiled steps. So only those that the script is known to hold are fetched
    during a run, and only if its code may look at them.

    Attributes:
        is_watched: Whether the script's code may run between two jobs.
    """

    def __init__(self, workers: WorkerSet, instances: SharedInstances) -> None:
        self.is_watched = True
        self._short_jobs = 0
        self._workers = workers
        self._instances = instances
        self._tied = self._find_tied() if workers.is_compiled else set()

    @property
    def needs_every_job(self) -> bool:
        """Whether `after_job` has anything to do."""
        return self.is_watched and self._workers.is_compiled and bool(self._tied or self._instances.envs)

    def after_job(self, steps: int) -> None:
        """Fetch those that the script holds, if it is watching. The job took so many steps in all."""
        if not self.needs_every_job:
            return
        held = self._tied | self._instances.envs.keys()
        self._fetch(held)
        if self._short_jobs < _TELLING_JOBS:
            self._short_jobs = self._short_jobs + 1 if steps <= _FEW_STEPS * len(held) else 0
            if self._short_jobs == _TELLING_JOBS:
                warnings.warn(
                    "The script holds the compiled environments' Python objects, so those are brought up to date "
                    "every few steps, for callbacks to see. That is slower than not compiling. Give the "
                    "environment's class or id in place of an instance, and read it through get_env().get_attr.",
                    stacklevel=1,
                )

    def after_run(self) -> None:
        """Fetch all that the script may hold a part of. It has no way to those that Gymnasium made from an id."""
        self.is_watched = True
        if self._workers.is_compiled:
            factories = enumerate(self._workers.whole.factories)
            self._fetch(
                env for env, factory in factories if env in self._instances.envs or not is_gymnasiums_own(factory)
            )

    def fetch_all(self) -> None:
        """Fetch every environment that is in this process."""
        if self._workers.is_compiled:
            self._fetch(range(self._workers.whole.total))

    def _fetch(self, envs: Iterable[int]) -> None:
        backend = self._workers.backend
        if isinstance(backend, LocalBackend):
            backend.fetch(envs)

    def _find_tied(self) -> set[int]:
        """The environments that share an object with their factory, such as one that a lambda merely returns."""
        factories = self._workers.whole.factories
        reached = ScriptValues(enters_classes=False)
        for factory in {id(factory): factory for factory in factories if not is_gymnasiums_own(factory)}.values():
            reached.add("the factory", factory)
        shared = {key for key, (_, value) in reached.found.items() if is_editable(value) or is_env(value)}
        envs = self._workers.backend.local_envs() if shared else None
        return {index for index, env in enumerate(envs or ()) if any(id(part) in shared for part in parts_of(env))}
