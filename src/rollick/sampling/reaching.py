"""The part of a sampler that serves a script which uses the environments themselves."""

import contextlib
import copy
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rollick.envs.changes import may_change
from rollick.envs.journal import EnvSnapshot
from rollick.envs.requests import EnvRequest
from rollick.envs.source import Factory
from rollick.errors import ConfigError, EnvError
from rollick.sampling.asking import Answers, ChangedFactory, Request, UnsendableError
from rollick.sampling.backends.inline import InlineBackend
from rollick.sampling.collector import Collector
from rollick.sampling.instances import note_stepped_elsewhere
from rollick.sampling.worker import Job


class ReachableCollector(Collector):
    """A collector whose environments the script may ask, change, borrow and share."""

    def ask(self, requests: Mapping[int, Request]) -> dict[int, Any]:
        """Internal. The environments' answers to these requests, by their index, on any backend.

        It may be called between any two steps. A request that fails raises, and leaves the sampler open.
        """
        answers = self._answer(requests)
        auto = self._auto
        is_harmless = not any(isinstance(request, EnvRequest) and may_change(request) for request in requests.values())
        self._was_changed |= not is_harmless
        if isinstance(answers.error, UnsendableError) and auto is not None and is_harmless:
            self.keep_here("the script asked for something that can't be pickled")
            answers = self._answer(requests)
        if auto is not None:
            auto.note_answered(requests, answers)
        if answers.error is not None:
            raise answers.error
        return answers.values

    def note_played(self) -> None:
        """Internal. Have the next collection start fresh episodes, since the script has stepped the environments."""
        self._was_played = True
        self._repeatable = None
        note_stepped_elsewhere(self._instances.envs.values())
        if self._auto is not None:
            self._auto.forget_jobs()

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """Internal. A context in which others may step the environments. It drops the rows that the sampler holds.

        Afterwards the episodes go on where they were. Those that can't be brought back give way to fresh ones.
        """
        snapshots = self._snapshots_to_come_back_to()
        self.held.fetch_all()
        try:
            yield
        finally:
            self.note_played()
        if self.is_closed:
            return
        if snapshots is None:
            self._start_episodes(Job(reset=True, from_seeds=self._is_at_start()))
        else:
            self._dispatch(self._open_storage(), self.new_rollout([]), Job(steps=0, restore=snapshots, is_quiet=True))
            self._was_played = False
        self.note_idle()

    def _snapshots_to_come_back_to(self) -> dict[int, EnvSnapshot] | None:
        storage = self._open_storage()
        self._rewind(storage)
        # Restoring repeats the script's changes, which would undo what the environments have made of them since.
        if not self._instances.are_as_left() or self._was_played or self._was_changed:
            return None
        with self._closing_on_error(), contextlib.suppress(ConfigError):  # from a state that can't be stored
            storage.exchange(self.worker_actor_set, Job(steps=0, take_snapshots=True), self.new_rollout([]))
            return copy.deepcopy(storage.backend.snapshots)
        return None

    def note_idle(self) -> None:
        """Internal. Note that a run has ended, so that the next notices if the script steps an instance meanwhile."""
        if not self.is_closed:
            self.held.after_run()
            self._instances.note_idle()

    def keep_here(self, reason: str) -> None:
        """Internal. Have "auto" keep the environments in this process, or bring them back. It affects no other."""
        self._open_storage()
        if self._auto is not None:
            self._repeatable = None
            with self._closing_on_error():
                self._auto.stay(reason)

    def local_envs(self) -> list[Any] | None:
        """Internal. The environments, or None if the backend that was asked for has them in other processes."""
        self.keep_here("the script uses the environments themselves")
        self.held.fetch_all()
        return self._workers.backend.local_envs()

    def share_instances(self, envs: Sequence[Any]) -> None:
        """Internal. Note that the script has these instances too, so that they are reset if it has stepped them."""
        self._instances.add(dict(enumerate(envs)))
        if self.is_compiled:
            self._repeatable = None  # which would leave them behind

    def give_envs_away(self, only_if_tied: bool) -> list[Any] | None:
        """Internal. The environments for another sampler to share, which this one then won't close.

        None if they aren't inline, or if `only_if_tied` and new ones from the same factories would do as well.
        """
        backend = self._workers.backend
        if not isinstance(backend, InlineBackend):
            return None
        if only_if_tied and not (self._auto is not None and self._auto.is_tied()):
            return None
        self.keep_here("another model shares the environments")
        for worker in backend.workers:
            worker.give_envs_away()
        self.held.fetch_all()
        self.share_instances(backend.local_envs())
        return backend.local_envs()

    def _answer(self, requests: Mapping[int, Request]) -> Answers:
        storage = self._open_storage()
        changing = [env for env, request in requests.items() if _may_leave_traces(request)]
        with self._closing_on_error(), self._instances.own_changes(changing):
            if self.ask_borrower is not None:
                return self.ask_borrower(requests)
            return storage.ask(self.worker_actor_set, requests)

    def _repeat_changes(self, given_factories: Sequence[Factory]) -> None:
        """Make the changes that the script made to earlier environments, and begin the first episodes after them."""
        changes = {
            env: given.to_repeat() for env, given in enumerate(given_factories) if isinstance(given, ChangedFactory)
        }
        for place in range(max(map(len, changes.values()), default=0)):
            try:
                self.ask({env: own[place] for env, own in changes.items() if place < len(own)})
            except EnvError as error:
                if self.is_closed:
                    raise
                warnings.warn(f"A change to the earlier environments can't be made to the new: {error}", stacklevel=3)
        if changes:
            self._start_episodes(Job(reset=True, from_seeds=True))


def _may_leave_traces(request: Request) -> bool:
    """Whether a request may alter an environment's fingerprint."""
    return not isinstance(request, EnvRequest) or request.kind not in ("get_attr", "has_attr", "is_wrapped")
