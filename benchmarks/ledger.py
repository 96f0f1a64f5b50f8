"""The finished measurements of one run of the speed benchmark, and its failures."""

import contextlib
import json
import sys
import time
import traceback

from forks import MeasurementError


class Ledger:
    """Keeps each measurement as a line of JSON in a file, and never makes one that the file already has.

    Args:
        conditions: Text that names the machine and the code. It is stored with each new measurement.
        may_measure: Whether to make the measurements that the file lacks. Otherwise each is a failure.

    Attributes:
        failures: The titles of the rows that have failed.
        conditions_met: The `conditions` of all measurements that were asked for.
    """

    def __init__(self, path, conditions, may_measure=True):
        self.failures = []
        self.conditions_met = set()
        self._path = path
        self._conditions = conditions
        self._may_measure = may_measure
        lines = path.read_text().splitlines() if path.exists() else []
        self._entries = {json.dumps(entry["key"]): entry for entry in map(json.loads, lines)}

    def result(self, title, key, measure):
        """The kept result for `key`, or else that of `measure()`. Both must be fit for JSON."""
        entry = self._entries.get(json.dumps(key)) or self._add(title, key, measure)
        self.conditions_met.add(entry["conditions"])
        return entry["result"]

    def _add(self, title, key, measure):
        if not self._may_measure:
            raise MeasurementError(f"{self._path} lacks {title}.")
        started = time.perf_counter()
        result = measure()
        seconds = round(time.perf_counter() - started, 1)
        print(f"{title}, {seconds} s: {result}", file=sys.stderr)
        entry = {"title": title, "seconds": seconds, "result": result, "conditions": self._conditions, "key": key}
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a") as file:
            file.write(f"{json.dumps(entry)}\n")
        self._entries[json.dumps(key)] = entry
        return entry

    @contextlib.contextmanager
    def attempt(self, title):
        """Report any error in the block and note it among the `failures`, so that the run goes on."""
        try:
            yield
        except Exception as error:
            cause = error if isinstance(error, MeasurementError) else traceback.format_exc()
            print(f"FAILED: {title}\n{cause}", file=sys.stderr)
            self.failures.append(title)
