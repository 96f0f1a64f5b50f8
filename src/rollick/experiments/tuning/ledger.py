"""The folder of a search, which holds every run that has ended."""

import contextlib
import dataclasses
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import filelock

from rollick.errors import CheckpointError, ConfigError
from rollick.experiments.runs import write_json
from rollick.files import archive
from rollick.files.locks import stale_lock_advice

DEFAULTS = 0
"""The number of the candidate that has the default settings."""

SUMMARY = "summary.json"
"""The file with the confirmed figures."""

_STATE = "search.json"
_RECORDS = "trials"
_LOCK = ".lock"

Ending = Literal["finished", "pruned", "too slow", "out of time", "failed"]


@dataclasses.dataclass(frozen=True)
class Record:
    """A run that has ended.

    Attributes:
        candidate: The number of its settings.
        confirms: Whether it belongs to the confirmation, and not to the search.
        seed: Its seed.
        point: Its place in the space. None for the defaults.
        settings: The values of the searched settings, for people to read.
        ending: How it ended.
        clock: The seconds that the search had spent by then.
        total: The steps that it was to take. 0 if it ended before that was known.
        steps: The steps that it took.
        seconds: The time that it trained for.
        overhead: The further seconds for starting and evaluating it.
        looks: Its scores along the way.
        score: Its final score, if it finished.
        reached: Whether it reached the threshold.
        error: If it failed, the message.
        details: If it failed, any traceback.
    """

    candidate: int
    confirms: bool
    seed: int
    point: dict[str, float] | None
    settings: dict[str, Any]
    ending: Ending
    clock: float
    total: int = 0
    steps: int = 0
    seconds: float = 0.0
    overhead: float = 0.0
    looks: list[float] = dataclasses.field(default_factory=list)
    score: float | None = None
    reached: bool = False
    error: str = ""
    details: str = ""


@dataclasses.dataclass
class State:
    """What a search has settled, beside its records.

    Attributes:
        problem: All that must be the same for a search to go on.
        seed: The search's seed.
        minutes: The time that it may take.
        run_seconds: How long a run trains, unless its steps are fixed.
        finalists: Once the search is over, the candidates that are confirmed beside the defaults, the best first.
        seconds: Once the confirmation is over too, the time that all of it took.
    """

    problem: dict[str, Any]
    seed: int
    minutes: float
    run_seconds: float | None
    finalists: list[int] | None = None
    seconds: float | None = None


class Ledger:
    """A search's state and records. Whatever is added is on the disk at once, and whole."""

    def __init__(self, folder: Path, state: State) -> None:
        """Go on with what `folder` holds, or else start with `state`. The folder must be `claimed`."""
        self.folder = folder
        self.state = state
        self.records: list[Record] = []
        stored = stored_state(folder)
        if stored is not None:
            _require_same(folder, stored.problem, state.problem)
            self.state = stored
            self.records = [_read(path, Record) for path in sorted((folder / _RECORDS).glob("[0-9]*.json"))]
            if state.minutes > stored.minutes:  # the search is taken up again
                self.state = dataclasses.replace(stored, finalists=None, seconds=None)
            self.state.minutes = state.minutes
        self.seconds_before = max([record.clock for record in self.records], default=0.0)
        if stored is not None and stored.seconds is not None:
            self.seconds_before = stored.seconds
        self.save_state()

    def save_state(self) -> None:
        """Write `state`."""
        write_json(self.folder / _STATE, dataclasses.asdict(self.state))

    def add(self, record: Record, agent: bytes | None = None) -> None:
        """Write a run's record, and its agent if it has one."""
        if agent is not None:
            with archive.atomically(self.agent_of(record)) as file:
                file.write(agent)
        write_json(self._stem(record).with_suffix(".json"), dataclasses.asdict(record))
        self.records.append(record)

    def agent_of(self, record: Record) -> Path:
        """The agent's file of a finished run of the confirmation."""
        return self._stem(record).with_suffix(".zip")

    def runs_of(self, candidate: int, *, confirming: bool) -> list[Record]:
        """A candidate's runs in the confirmation or in the search, in the order of their seeds."""
        found = [each for each in self.records if each.candidate == candidate and each.confirms == confirming]
        return sorted(found, key=lambda record: record.seed)

    def searched(self) -> dict[int, list[Record]]:
        """The runs of the search, by their candidates' numbers."""
        found: dict[int, list[Record]] = {}
        for record in sorted(self.records, key=lambda record: (record.candidate, record.seed)):
            if not record.confirms:
                found.setdefault(record.candidate, []).append(record)
        return found

    def forget_all(self) -> None:
        """Delete the records of a search that can't work, so that the folder serves again once the cause is mended."""
        for record in self.records:
            self._stem(record).with_suffix(".json").unlink()
        self.records = []

    def _stem(self, record: Record) -> Path:
        return self.folder / _RECORDS / f"{record.candidate:04}-{record.seed}"


def stored_state(folder: Path) -> State | None:
    """The state of the search in a folder, if it holds one of which a run has ended."""
    if (folder / _STATE).is_file() and any((folder / _RECORDS).glob("[0-9]*.json")):
        state: State = _read(folder / _STATE, State)
        return state
    return None


def is_search(folder: Path) -> bool:
    """Whether `folder` is one that `rollick tune` has made."""
    return (folder / _STATE).is_file()


def confirmed_agents(folder: Path) -> dict[str, list[Path]]:
    """The agents' files of each finalist that has any, by its name. The search in `folder` must be over."""
    try:
        finalists = json.loads((folder / SUMMARY).read_bytes())["finalists"]
        return {each["name"]: [folder / agent for agent in each["agents"]] for each in finalists if each["agents"]}
    except FileNotFoundError:
        raise ConfigError(f"The search in {folder} has confirmed nothing yet. Repeat its command to go on.") from None
    except (ValueError, TypeError, KeyError) as error:
        raise CheckpointError(f"{folder / SUMMARY} is damaged: {error!r}. Repeat the search's command.") from None


def first_free(folders: Iterable[Path]) -> Path:
    """Make the first of the folders that doesn't exist."""
    for folder in folders:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):  # of two searches that start at once, one gets it
            folder.mkdir()
            return folder
    raise AssertionError("The folders never end.")


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """A context in which nobody else uses a folder that is new, or empty, or holds a search."""
    is_taken = folder.is_file() or (folder.is_dir() and any(folder.glob("[!.]*")))
    if is_taken and not is_search(folder):
        raise ConfigError(f"{folder} exists, and is neither empty nor the folder of a search. Give another --out.")
    lock = filelock.FileLock(folder / _LOCK)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except filelock.Timeout:
        advice = stale_lock_advice(folder / _LOCK)
        raise CheckpointError(
            f"Another search is writing to {folder}. Stop it, or give another --out.{advice}"
        ) from None
    except OSError as error:
        raise ConfigError(f"{folder} can't be written to: {error.strerror}. Give another --out.") from None
    try:
        yield
    finally:
        lock.release()


def _require_same(folder: Path, stored: Mapping[str, Any], asked: Mapping[str, Any]) -> None:
    for name in {**stored, **asked}:
        if stored.get(name) != asked.get(name):
            raise ConfigError(
                f"The search in {folder} has {name}={stored.get(name)!r:.300}, and can't go on with "
                f"{asked.get(name)!r:.300}. Give what it had, or another --out."
            )


def _read(path: Path, kind: type[Any]) -> Any:
    try:
        return kind(**json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"{path} is damaged: {error}. Delete it, or give another --out.") from None
