"""The same few steps again and again, without the exchange between a sampler and its workers.

DQN's round is four steps and A2C's five. With a cheap environment, an exchange takes as long as those.
"""

import time

from rollick.envs.driver import IDLE
from rollick.experience.rollout import Rollout
from rollick.sampling.storage import Storage
from rollick.sampling.worker import Worker


class Shortcut:
    """Repeats the last collection of a lone worker in this thread, whose one table had room for it and kept its place.

    It is good until the sampler does anything else. Each call overwrites the same rollout.
    """

    def __init__(self, storage: Storage, worker: Worker, rollout: Rollout, steps: int) -> None:
        self._storage, self._worker, self._rollout, self._steps = storage, worker, rollout, steps

    def collect(self) -> Rollout:
        started, storage, rollout = time.perf_counter(), self._storage, self._rollout
        driver, dispatcher, table = self._worker.driver, self._worker.dispatcher, storage.tables[0]
        finals = driver.recorders[0].finals = []
        driver.steps = driver.tick = 0
        rollout.endings = driver.endings = []
        dispatcher.seconds = 0.0
        table.rewind()
        while driver.tick < self._steps:
            driver.play(dispatcher.act, self._steps - driver.tick)
        driver.pulse[0], rollout.steps = IDLE, driver.steps
        for stream, index, final in finals:
            table.keep_final(stream * table.capacity + index, final)
        storage.timing[0] += dispatcher.seconds
        storage.timing[1] += time.perf_counter() - started
        return rollout
