"""Using one model from several threads."""

import contextlib
import threading
from collections.abc import Iterator

from rollick.errors import RollickError


class ThreadGuard:
    """Lets one thread train a model, while others may use it between its updates.

    Attributes:
        weights: Held during an update, and by whatever reads the model as a whole, such as `predict` and `save`.
    """

    def __init__(self) -> None:
        self.weights = threading.RLock()
        self._training = threading.RLock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ThreadGuard, ()

    @contextlib.contextmanager
    def claimed(self, method: str) -> Iterator[None]:
        """A context in which no other thread trains the model. If one does, it is an error that names `method`."""
        if not self._training.acquire(blocking=False):
            raise RollickError(
                f"{method} can't be called, since this model's learn or update is already running in another thread. "
                "Wait for that, end it with model.stop(), or give each thread a model of its own."
            )
        try:
            yield
        finally:
            self._training.release()

    def is_claimed_elsewhere(self) -> bool:
        """Whether another thread trains the model at this moment."""
        if not self._training.acquire(blocking=False):
            return True
        self._training.release()
        return False

    def waited_for(self) -> contextlib.AbstractContextManager[bool]:
        """A context like `claimed`, which begins once any other thread has finished training."""
        return self._training
