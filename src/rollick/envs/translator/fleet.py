"""Some environments, compiled: their machine code, their memory, and the ways between that and the Python objects."""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rollick.envs.translator import memory
from rollick.envs.translator.differences import first_difference
from rollick.envs.translator.edits import Watch
from rollick.envs.translator.entries import Entries
from rollick.envs.translator.loading import Image, MisfitError, Mutability, Path, load
from rollick.envs.translator.machine_code import MachineCode, machine_code
from rollick.envs.translator.objects import shared
from rollick.envs.translator.reading import Reader
from rollick.envs.translator.refusals import DifferenceError, LimitError, RefusalError
from rollick.envs.translator.states import Anchors, Builder, Describer, State, name_of

__all__ = ["Fleet", "shared"]

Around = Callable[[int, Callable[[], Any]], Any]

_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)
_RELEASE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
_MOST_EXAMPLES = 2  # that the first translation learns from. The others usually fit.


def _at(offset: int) -> int:
    """The place of a word in a context."""
    return offset // memory.WORD


class Fleet:
    """Compiles some functions for some objects, and keeps each object's state in memory of its own.

    The Python objects are up to date only after `pull`. Compiled code sees changes to them only after `push`.

    Args:
        subjects: One object for each environment.
        entries: The functions by name. Each takes a subject, and returns None or a number that isn't negative.
        around: `around(i, function)` calls a function with environment i's global random state in place.
        keeps_results: Whether the entries return any value instead, which `result` then gives.

    Attributes:
        contexts: An address for each environment.
        addresses: For each entry: the address of `int64 f(int64 context)`, which needs no interpreter lock.
            A negative result is a `fault`.
        version: Counts the translations. The `addresses` change with it.
        stop: While its one element isn't 0, long loops end with a `KeyboardInterrupt`. Ctrl-C sets it.

    Raises:
        RefusalError: Something can't be compiled.
    """

    def __init__(
        self,
        subjects: Sequence[Any],
        entries: Mapping[str, Callable[[Any], Any]],
        around: Around = lambda i, function: function(),
        keeps_results: bool = False,
    ) -> None:
        self._subjects = list(subjects)
        self._functions = dict(entries)
        self._around = around
        self._keeps_results = keeps_results
        self._is_loaded = False  # after a refusal, only the Python objects have the state
        self._has_run = False
        self._words = np.zeros((len(subjects), _at(memory.CONTEXT_BYTES)), np.int64)
        self._deferred = self._words[:, _at(memory.DEFERRED)]
        self._images: dict[int, Image] = {}
        self._watches: dict[int, Watch] = {}
        self._anchors: dict[int, Anchors] = {}
        self._up_to_date: set[int] = set()  # whose Python objects have been current since the last `catch_up`
        self.contexts = self._words.ctypes.data + memory.CONTEXT_BYTES * np.arange(len(subjects), dtype=np.int64)
        self.stop = np.zeros(1, np.int64)
        self.version = 0
        self._translate(self._subjects[:_MOST_EXAMPLES])
        # At the interpreter's exit, whatever closes the environments may still read their state.
        weakref.finalize(self, _free_heaps, self._code, self._words).atexit = False

    # Translating and loading.

    def _translate(self, examples: list[Any]) -> None:
        """Translate for the Python objects as they are, and load them all."""
        dropped = [pair for image in self._images.values() for pair in image.left_out] if self._has_run else []
        if not self._is_loaded:  # the types that led to a refusal may no longer hold
            self._entries = Entries(self._functions, self._keeps_results)
            self._program = self._entries.program
        self._is_loaded = False
        self._entries.translate(examples)
        try:
            images = self._load_all()
        except MisfitError:
            self._entries.translate(self._subjects)
            images = self._load_all()
        self._refuse_sharing(images)
        _refuse_lost_lists(dropped, images)
        self._code = machine_code(self._entries.module())
        self.addresses = {name: self._code.address(f"entry_{name}") for name in self._functions}
        self._callables = {name: _ENTRY(address) for name, address in self.addresses.items()}
        self._release = _RELEASE(self._code.address("release"))
        self.version += 1
        for i, image in enumerate(images):
            self._install(i, image)
        self._is_loaded = True

    def _load_all(self) -> list[Image]:
        self._can_change = Mutability()
        return [self._load(i) for i in range(len(self._subjects))]

    def _load(self, i: int) -> Image:
        image: Image = self._around(i, lambda: load(self._program, self._can_change, self._subjects[i]))
        return image

    def _refuse_sharing(self, images: Iterable[Image]) -> None:
        seen: set[int] = set()
        for image in images:
            for key, (cell, is_global) in image.changed.items():
                if is_global or key in seen:
                    whose = "a module or a class" if is_global else "several environments"
                    lines = () if cell.changed_at is None else (cell.changed_at,)
                    edit = "Give each environment a copy of its own, in __init__ or in reset."
                    raise RefusalError(f"a change of an object that belongs to {whose}", edit, lines)
            seen.update(image.changed)

    def _install(self, i: int, image: Image) -> None:
        words = self._words[i]
        self._release(0, int(words[_at(memory.CHUNKS)]))
        words[:] = 0
        words[_at(memory.SUBJECT) : _at(memory.RESULT)] = image.roots
        words[_at(memory.CHUNK_BYTES)] = memory.SMALLEST_CHUNK
        words[_at(memory.STOP)] = self.stop.ctypes.data
        self._images[i] = image
        self._watches[i] = Watch(image)
        self._up_to_date.add(i)
        self._anchors.pop(i, None)

    def push(self, indices: Iterable[int]) -> None:
        """Load environments from their Python objects. If the code doesn't fit those, it is translated again."""
        indices = list(indices)
        self._has_run |= bool(self._words[:, _at(memory.FUEL)].any())
        if not self._is_loaded:
            self._translate(self._subjects)
            return
        self.make_deferred_calls()
        try:
            images = {i: self._load(i) for i in indices}
        except MisfitError:
            for i in set(range(len(self._subjects))).difference(indices):
                self._pull_keeping_edits(i)
            self._translate(self._subjects)
            return
        if any(image.changed for image in images.values()):
            self._refuse_sharing((self._images | images).values() if len(images) > 1 else images.values())
        for i, image in images.items():
            self._install(i, image)

    def pull(self, i: int) -> None:
        """Bring an environment's Python objects up to date. What has been assigned to those directly is kept."""
        if self._is_loaded and self._pull_keeping_edits(i):
            self.push([i])

    def _pull_keeping_edits(self, i: int) -> bool:
        watch = self._watches[i]
        make_edits_again = watch.keep_edits() if watch.has_edits() else None
        self._read_state(i)
        if make_edits_again is not None:
            make_edits_again()
        return make_edits_again is not None

    def _read_state(self, i: int) -> None:
        reader = Reader(self._program, self._images[i])
        roots = self._words[i, _at(memory.SUBJECT) : _at(memory.RESULT)].tolist()
        self._around(i, lambda: (reader.value(*roots[:2]), reader.value(*roots[2:])))
        self._watches[i].renew()
        self._up_to_date.add(i)

    def catch_up(self) -> None:
        """Load what has been assigned to the Python objects, and give the warnings and log records that wait."""
        if not self._is_loaded:
            self.push([])
        self.make_deferred_calls()
        edited = [i for i, watch in self._watches.items() if watch.has_edits(is_quick=i not in self._up_to_date)]
        for i in edited:
            self._pull_keeping_edits(i)
        if edited:
            self.push(edited)
        self._up_to_date.clear()

    def make_deferred_calls(self) -> None:
        """Give the warnings and log records that wait."""
        for i in self._deferred.nonzero()[0].tolist():
            calls = self._reader(i).chain(int(self._words[i, _at(memory.DEFERRED) + 1]))
            self._words[i, _at(memory.DEFERRED) : _at(memory.DEFERRED) + 2] = 0
            for function, *args in reversed(calls):
                function(*args)

    def _reader(self, i: int) -> Reader:
        return Reader(self._program, self._images[i], in_place=False)

    @property
    def left_out(self) -> list[str]:
        """What compiled code doesn't compute or keep, since nothing that it needs depends on that."""
        lists = [name_of(path).rpartition(".")[2] or "a list" for path, _ in self._images[0].left_out]
        values = [f"{place}, because of {reason}" for place, reason in self._program.left_out.items()]
        return [*(f"the list {name}, which is only appended to" for name in dict.fromkeys(lists)), *values]

    # Running.

    def call(self, i: int, name: str) -> int:
        """Run an entry for an environment. A fault is raised."""
        number: int = self._callables[name](self._words.ctypes.data + memory.CONTEXT_BYTES * i)
        if number < 0:
            raise self.fault(i)
        return number

    def result(self, i: int) -> Any:
        """With `keeps_results`: a copy of what the latest entry returned."""
        return self._reader(i).value(*self._words[i, _at(memory.RESULT) : _at(memory.DEFERRED)].tolist())

    def fault(self, i: int) -> BaseException:
        """The exception that ended an environment's latest entry. Its notes have the user's lines."""
        words = self._words[i]
        cls, message = self._program.faults.things[words[_at(memory.FAULT)]]
        if signal := int(words[_at(memory.SIGNAL)]):
            error: BaseException = ctypes.cast(signal, ctypes.py_object).value
            ctypes.pythonapi.Py_DecRef(ctypes.c_void_p(signal))
            words[_at(memory.SIGNAL)] = 0
            self.stop[0] = 0
        else:
            tag = self._program.tag(tuple)
            args = self._reader(i).value(tag, int(words[_at(memory.FAULT_ARGUMENTS)])) if message is None else [message]
            error = cls(*args) if message != "" else cls()
        for number in words[_at(memory.TRACE) :][: words[_at(memory.TRACE_LENGTH)]].tolist():
            line = self._program.lines.things[number]
            error.add_note(f"At {line}: {line.text}")
        return error

    # Checking.

    def _anchors_of(self, i: int) -> Anchors:
        if i not in self._anchors:
            self._anchors[i] = Anchors(self._images[i])
        return self._anchors[i]

    def _outcome(self, i: int, result: Any) -> State:
        """The state of the Python objects, the shared arrays and an entry's result."""
        describer = Describer(self._anchors_of(i))
        outcome: State = self._around(i, describer.state)
        for path, array in self._images[i].shared:
            if array.is_compared:
                outcome[name_of(path)] = ["array", np.array(array), None]
        outcome["the result"] = Describer(self._anchors_of(i), by_value=True).node(result)
        return outcome

    def check(self, i: int, name: str) -> int:
        """`call` an entry, and also run it in Python from the same state. Only the compiled outcome stays.

        Raises:
            DifferenceError: The results or the next states differ.
        """
        self.pull(i)
        self.make_deferred_calls()
        image = self._images[i]
        buffers = _copies_of_shared(image)
        lengths = [(items, len(items)) for _, items in image.left_out]
        python_error = None
        try:
            result = self._around(i, functools.partial(self._functions[name], self._subjects[i]))
        except Exception as error:
            python_error = error
        else:
            expected = self._outcome(i, result if self._keeps_results else int(result or 0))
        assigned = self._watches[i].edited_constant()
        for array, contents in buffers:
            array[...] = contents
        for items, length in lengths:
            del items[length:]

        try:
            number = self.call(i, name)
        except Exception as error:
            if python_error is None and not isinstance(error, LimitError):
                raise DifferenceError(f"Compiled code raises {error!r}, and Python doesn't. {_REMEDY}") from error
            raise
        finally:
            self._words[i, _at(memory.DEFERRED) : _at(memory.DEFERRED) + 2] = 0  # Python has made those calls
            self._read_state(i)
        if python_error is not None:
            raise DifferenceError(
                f"Python raises {python_error!r}, and compiled code doesn't. {_REMEDY}"
            ) from python_error
        if assigned is not None:
            raise DifferenceError(f"Python assigns {assigned}, and compiled code doesn't. {_REMEDY}")
        found = self._outcome(i, self.result(i) if self._keeps_results else number)
        difference = first_difference(expected, found, self._program.uses_float32)
        if difference is not None:
            place, in_python, compiled = difference
            values = f"{in_python!r:.200} in Python, but {compiled!r:.200} in compiled code"
            raise DifferenceError(f"After {name}, {place} is {values}. {_REMEDY}")
        return number

    @contextlib.contextmanager
    def rehearsal(self, i: int) -> Iterator[None]:
        """Undo, at the end, all that entries have done to an environment meanwhile."""
        self.pull(i)
        self.push([i])
        image = self._images[i]
        words = image.words.copy()
        buffers = _copies_of_shared(image)
        version = self.version
        try:
            yield
        finally:
            assert self.version == version, "the code can't be translated again during a rehearsal"
            image.words[:] = words
            for array, contents in buffers:
                array[...] = contents
            self._install(i, image)
            self._read_state(i)

    # Checkpoints.

    def state(self, i: int) -> State:
        """All that compiled code can change in an environment, as plain data."""
        self.pull(i)
        state: State = self._around(i, Describer(self._anchors_of(i)).state)
        return state

    def set_state(self, i: int, state: State) -> None:
        """Give an environment a `state` of one that was built in the same way."""
        self.pull(i)
        self._around(i, lambda: Builder(self._program, self._anchors_of(i)).set_state(state))
        self.push([i])
        self._has_run = True


_REMEDY = "Train with compile_env=False, and please report this difference."


def _copies_of_shared(image: Image) -> list[tuple[Any, Any]]:
    """Each shared array that an entry may write, with a copy of what it holds now."""
    return [(array, np.array(array)) for _, array in image.shared if array.is_compared and array.flags.writeable]


def _refuse_lost_lists(dropped: list[tuple[Path | None, list[Any]]], images: list[Image]) -> None:
    """Refuse a translation that reads a list which earlier steps didn't append to."""
    still_left_out = {id(items) for image in images for _, items in image.left_out}
    loaded = {id(origin.thing) for image in images for origin in image.origins}
    for path, items in dropped:
        if id(items) in loaded and id(items) not in still_left_out:
            name = name_of(path).rpartition(".")[2]
            construct = f"a change after which the code reads the list {name}, whose items have been left out so far"
            raise RefusalError(construct, "Make that change before training, or keep the items in a list that is read.")


def _free_heaps(code: MachineCode, words: Any) -> None:
    release = _RELEASE(code.address("release"))
    for latest in words[:, _at(memory.CHUNKS)].tolist():
        release(0, latest)
