"""The code for what `library/array_primitives.py` describes."""

import functools

import numpy as np

from rollick.envs.translator import memory
from rollick.envs.translator.arithmetic import as_real, cast, from_bit
from rollick.envs.translator.frame import Frame
from rollick.envs.translator.functions import call_function, primitive
from rollick.envs.translator.kinds import ArrayKind, Number, Record, Type
from rollick.envs.translator.library import array_primitives, numbers
from rollick.envs.translator.objects import is_number_dtype
from rollick.envs.translator.refusals import LimitError, RefusalError
from rollick.envs.translator.values import NONE_VALUE, Value, constant, number, record


def _header_bytes(rank: int) -> int:
    return memory.ARRAY_SHAPE + 2 * rank * memory.WORD


def _shape(frame: Frame, array: Value) -> list[str]:
    return [frame.load(array.words[0], memory.ARRAY_SHAPE + memory.WORD * axis) for axis in range(array.kind.rank)]


def _strides(frame: Frame, array: Value) -> list[str]:
    first = memory.ARRAY_SHAPE + memory.WORD * array.kind.rank
    return [frame.load(array.words[0], first + memory.WORD * axis) for axis in range(array.kind.rank)]


def _product(frame: Frame, words: list[str]) -> str:
    return functools.reduce(functools.partial(frame.compute, "mul"), words) if words else "1"


def array_attribute(frame: Frame, array: Value, name: str) -> Value | None:
    """One of the attributes that the translator knows itself, or None for any other."""
    kind = array.kind
    constants = {"ndim": kind.rank, "dtype": kind.dtype, "itemsize": kind.dtype.itemsize}
    if name in constants:
        return constant(constants[name])
    if name in ("shape", "strides"):
        words = _shape(frame, array) if name == "shape" else _strides(frame, array)
        return record(tuple, (number(int, word) for word in words))
    if name == "size":
        return number(int, _product(frame, _shape(frame, array))) if kind.rank else constant(1)
    return None


def whole_word(frame: Frame, value: Value) -> str:
    """The word of a whole number of any class."""
    return frame.word(frame.by_kind(value, lambda one: cast(frame, one, int)))


def _whole_words(frame: Frame, values: Value) -> list[str]:
    if not isinstance(values.kind, Record):
        raise RefusalError("an array whose number of axes isn't constant", "Write its shape as a tuple, axis by axis.")
    return [whole_word(frame, item) for item in values.items]


def _strides_in_order(frame: Frame, shape: list[str], itemsize: int) -> list[str]:
    return [_product(frame, [str(itemsize), *shape[axis + 1 :]]) for axis in range(len(shape))]


def _describe(frame: Frame, block: str, *words: str) -> None:
    for i, word in enumerate(words):
        frame.store(block, memory.ARRAY_OWNER + memory.WORD * i, word)


@primitive(array_primitives.new_array)
def _new_array(frame: Frame, shape: Value, dtype: Value) -> Value:
    sizes = _whole_words(frame, shape)

    def make(one: Value) -> Value:
        if not is_number_dtype(np.dtype(one.constant)):
            raise RefusalError(f"an array of the dtype {np.dtype(one.constant)}", "Use a list, or an array of numbers.")
        kind = ArrayKind(np.dtype(one.constant), len(sizes))
        n_bytes = str(kind.dtype.itemsize)
        for size in sizes:  # each factor is checked, so that no product overflows
            n_bytes = frame.compute("mul", n_bytes, size)
            too_large = frame.compute("icmp ugt", frame.compute("or", n_bytes, size), memory.MOST_HEAP_BYTES)
            frame.fail_if(too_large, LimitError, "an array needs more than 2 GiB")
        n_bytes = frame.compute("and", frame.compute("add", n_bytes, memory.WORD - 1), -memory.WORD)
        block = frame.allocate(frame.compute("add", n_bytes, _header_bytes(kind.rank)), memory.IS_ARRAY)
        data = frame.compute("add", block, _header_bytes(kind.rank))
        frame.native("zero", data, n_bytes)
        _describe(frame, block, block, data, "1", *sizes, *_strides_in_order(frame, sizes, kind.dtype.itemsize))
        return Value(Type(kind), (block,))

    return frame.by_constant(dtype, make)


@primitive(array_primitives.view)
def _view(frame: Frame, array: Value, offset: Value, shape: Value, strides: Value) -> Value:
    kind = array.kind
    sizes = _whole_words(frame, shape)
    steps = _whole_words(frame, strides)
    is_in_order = "true"
    for size, step, usual in zip(sizes, steps, _strides_in_order(frame, sizes, kind.dtype.itemsize), strict=True):
        fits = frame.emit(f"or i1 {frame.compute('icmp eq', step, usual)}, {frame.compute('icmp eq', size, 1)}")
        is_in_order = frame.emit(f"and i1 {is_in_order}, {fits}")
    owner = frame.load(array.words[0], memory.ARRAY_OWNER)
    data = frame.compute("add", frame.load(array.words[0], memory.ARRAY_DATA), whole_word(frame, offset))
    block = frame.allocate(_header_bytes(len(sizes)), memory.IS_ARRAY)
    _describe(frame, block, owner, data, from_bit(frame, is_in_order).words[0], *sizes, *steps)
    return Value(Type(ArrayKind(kind.dtype, len(sizes), kind.sources)), (block,))


@primitive(array_primitives.same_memory)
def _same_memory(frame: Frame, a: Value, b: Value) -> Value:
    owners = [frame.load(array.words[0], memory.ARRAY_OWNER) for array in (a, b)]
    return from_bit(frame, frame.compute("icmp eq", *owners))


@primitive(array_primitives.call_argsort)
def _call_argsort(frame: Frame, address: Value, values: Value, order: Value) -> Value:
    function = frame.emit(f"inttoptr i64 {frame.word(address)} to ptr")
    arguments = ", ".join(f"i64 {frame.load(array.words[0], memory.ARRAY_DATA)}" for array in (values, order))
    status = frame.emit(f"call i32 {function}({arguments}, i64 {_shape(frame, values)[0]}, ptr null)")
    return number(int, frame.emit(f"sext i32 {status} to i64"))


def _offset_of_position(frame: Frame, array: Value, position: Value) -> str:
    """How many bytes after an array's first element the one at a position in C order is."""
    word = whole_word(frame, position)
    if array.kind.rank < 2:
        return _product(frame, [word, *_strides(frame, array)])

    def by_axes() -> Value:
        rest = word
        offset = "0"
        outermost, *strides = _strides(frame, array)
        for size, stride in zip(_shape(frame, array)[:0:-1], strides[::-1], strict=True):
            offset = frame.compute("add", offset, frame.compute("mul", frame.compute("urem", rest, size), stride))
            rest = frame.compute("udiv", rest, size)
        return number(int, frame.compute("add", offset, frame.compute("mul", rest, outermost)))

    is_in_order = frame.compute("icmp ne", frame.load(array.words[0], memory.ARRAY_IN_ORDER), 0)
    in_order = number(int, frame.compute("mul", word, array.kind.dtype.itemsize))
    return frame.choose(is_in_order, lambda: in_order, by_axes).words[0]


def _llvm_type(dtype: np.dtype[np.generic]) -> str:
    return "float" if dtype == "f4" else f"i{8 * dtype.itemsize}"


def _read(frame: Frame, array: Value, offset: str) -> Value:
    dtype = array.kind.dtype
    place = frame.pointer(frame.load(array.words[0], memory.ARRAY_DATA), offset)
    word = frame.emit(f"load {_llvm_type(dtype)}, ptr {place}, align 1")
    if dtype == "f4":
        word = frame.emit(f"bitcast double {frame.emit(f'fpext float {word} to double')} to i64")
    elif dtype.itemsize < 8:
        word = frame.emit(f"{'sext' if dtype.kind == 'i' else 'zext'} {_llvm_type(dtype)} {word} to i64")
    return number(dtype.type, word)


def _write(frame: Frame, array: Value, offset: str, value: Value) -> Value:
    dtype = array.kind.dtype
    value = frame.by_kind(value, lambda one: cast(frame, one, dtype.type))
    word = frame.word(value)
    if dtype == "f4":
        word = frame.emit(f"fptrunc double {as_real(frame, value)} to float")
    elif dtype.itemsize < 8:
        word = frame.emit(f"trunc i64 {word} to {_llvm_type(dtype)}")
    place = frame.pointer(frame.load(array.words[0], memory.ARRAY_DATA), offset)
    frame.do(f"store {_llvm_type(dtype)} {word}, ptr {place}, align 1")
    frame.note_change(array.kind.sources)
    return NONE_VALUE


@primitive(array_primitives.element)
def _element(frame: Frame, array: Value, position: Value) -> Value:
    return frame.by_kind(array, lambda one: _read(frame, one, _offset_of_position(frame, one, position)))


@primitive(array_primitives.set_element)
def _set_element(frame: Frame, array: Value, position: Value, value: Value) -> Value:
    return frame.by_kind(array, lambda one: _write(frame, one, _offset_of_position(frame, one, position), value))


def is_whole(value: Value) -> bool:
    """Whether a value is sure to be a whole number, and no bool."""
    kinds = value.type.kinds
    return all(isinstance(kind, Number) and not kind.is_real and kind.cls not in (bool, np.bool_) for kind in kinds)


def element_indices(array: Value, index: Value) -> list[Value] | None:
    """The numbers in an index that has a whole number for each axis. None for any other index."""
    indices = index.items if isinstance(index.kind, Record) and index.kind.cls is tuple else [index]
    return indices if len(indices) == array.kind.rank and all(map(is_whole, indices)) else None


def _offset_of_indices(frame: Frame, array: Value, indices: list[Value]) -> str:
    offset = "0"
    for index, size, stride in zip(indices, _shape(frame, array), _strides(frame, array), strict=True):
        position = checked_position(frame, whole_word(frame, index), size)
        offset = frame.compute("add", offset, frame.compute("mul", position, stride))
    return offset


def checked_position(frame: Frame, index: str, size: str) -> str:
    """An index as a position from the start. One that is out of bounds is an `IndexError`."""
    from_end = frame.compute("icmp slt", index, 0)
    position = frame.emit(f"select i1 {from_end}, i64 {frame.compute('add', index, size)}, i64 {index}")
    numbers_in_message = [number(int, index), number(int, size)]
    frame.unless(
        frame.compute("icmp uge", position, size), lambda: call_function(frame, numbers.fail_at, numbers_in_message)
    )
    return position


def read_element(frame: Frame, array: Value, indices: list[Value]) -> Value:
    """`array[i, j]`."""
    return _read(frame, array, _offset_of_indices(frame, array, indices))


def write_element(frame: Frame, array: Value, indices: list[Value], value: Value) -> Value:
    """`array[i, j] = number`."""
    offset = _offset_of_indices(frame, array, indices)
    if array.kind.dtype.kind in "iu":
        value = call_function(frame, numbers.as_element, [constant(array.kind.dtype.type), value])
    return _write(frame, array, offset, value)
