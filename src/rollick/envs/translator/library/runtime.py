"""The heap: growing containers, finding keys, and collecting garbage. `memory.py` has the layouts.

Containers are given by their addresses. In this module an `int` wraps around, and loops don't poll.
"""

from rollick.envs.translator import memory
from rollick.envs.translator.library.primitives import cast, context, native, peek, poke, word_as_real
from rollick.envs.translator.memory import HEADER, PAIR, WORD

_LENGTH = memory.LENGTH + WORD
_SPREAD = 0x2545F4914F6CDD1D


def _size(block: int) -> int:
    size: int = peek(block) & memory.SIZE_MASK
    return size


def _point(pair: int, block: int) -> None:
    poke(pair, memory.BLOCK)
    poke(pair + WORD, block)


def reserve(container: int, n_bytes: int) -> None:
    """Give a container a block with room for so many bytes of items, and keep those that it has."""
    block = native("allocate", HEADER + n_bytes, memory.HAS_PAIRS)
    native("zero", block + HEADER, n_bytes)
    old = peek(container + memory.ITEMS + WORD)
    if old:
        native("move", block + HEADER, old + HEADER, _size(old) - HEADER)
    _point(container + memory.ITEMS, block)


def lengthen(container: int, item_bytes: int) -> int:
    """Add a place at a container's end, and return its address."""
    n = peek(container + _LENGTH)
    block = peek(container + memory.ITEMS + WORD)
    if block == 0 or HEADER + (n + 1) * item_bytes > _size(block):
        reserve(container, (2 * n + 4) * item_bytes)
    poke(container + _LENGTH, n + 1)
    place: int = peek(container + memory.ITEMS + WORD) + HEADER + n * item_bytes
    return place


def shorten(container: int, n: int) -> None:
    """Keep the first `n` items or entries."""
    poke(container + _LENGTH, n)
    index = peek(container + memory.INDEX + WORD)
    if index:
        poke(index + HEADER, 0)


def remove(container: int, i: int, item_bytes: int) -> None:
    """Take out an item or an entry."""
    n = peek(container + _LENGTH) - 1
    gap = peek(container + memory.ITEMS + WORD) + HEADER + i * item_bytes
    native("move", gap, gap + item_bytes, (n - i) * item_bytes)
    shorten(container, n)


def frozen(items: int) -> int:
    """A tuple of a list's items."""
    n_bytes = peek(items + _LENGTH) * PAIR
    block: int = native("allocate", HEADER + n_bytes, memory.HAS_PAIRS)
    native("move", block + HEADER, peek(items + memory.ITEMS + WORD) + HEADER, n_bytes)
    return block


def _hash(tag: int, word: int) -> int:
    """A hash that equal keys share. Objects move, so their addresses can't count."""
    category = tag & memory.CATEGORY_MASK
    if category == memory.REAL:
        word = cast(word_as_real(word) * 1024.0, int)
    elif category == memory.INTEGER:
        word <<= 10
    elif category == memory.TUPLE:
        block = word
        word = 1
        for pair in range(block + HEADER, block + _size(block), PAIR):
            word = word * 31 + _hash(peek(pair), peek(pair + WORD))
    elif category == memory.BLOCK:
        word = 0
    word *= _SPREAD
    return word ^ (word >> 32)


def _are_equal(tag: int, word: int, other_tag: int, other_word: int) -> bool:
    if tag == other_tag and word == other_word:
        return True
    category = tag & memory.CATEGORY_MASK
    other_category = other_tag & memory.CATEGORY_MASK
    if category == memory.INTEGER and other_category == memory.INTEGER:
        return word == other_word
    if category == memory.TUPLE and other_category == memory.TUPLE:
        return _are_equal_tuples(word, other_word)
    if category == memory.REAL and other_category == memory.REAL:
        return bool(word_as_real(word) == word_as_real(other_word))
    if category == memory.REAL and other_category == memory.INTEGER:
        return bool(word_as_real(word) == other_word)
    if category == memory.INTEGER and other_category == memory.REAL:
        return bool(word == word_as_real(other_word))
    return False


def _are_equal_tuples(one: int, other: int) -> bool:
    if _size(one) != _size(other):
        return False
    for at in range(HEADER, _size(one), PAIR):
        if not _are_equal(peek(one + at), peek(one + at + WORD), peek(other + at), peek(other + at + WORD)):
            return False
    return True


def find(entries: int, tag: int, word: int) -> int:
    """The position of a key in a dict or a set, or -1."""
    n = peek(entries + _LENGTH)
    if n > memory.MOST_UNINDEXED:
        return _find_by_hash(entries, tag, word)
    keys = peek(entries + memory.ITEMS + WORD) + HEADER
    for i in range(n):
        if _are_equal(tag, word, peek(keys + 2 * PAIR * i), peek(keys + 2 * PAIR * i + WORD)):
            return i
    return -1


def _find_by_hash(entries: int, tag: int, word: int) -> int:
    index = _up_to_date_index(entries)
    keys = peek(entries + memory.ITEMS + WORD) + HEADER
    mask = (_size(index) - HEADER) // WORD - 2
    place = _hash(tag, word) & mask
    while True:
        i: int = peek(index + HEADER + WORD + WORD * place) - 1
        if i < 0 or _are_equal(tag, word, peek(keys + 2 * PAIR * i), peek(keys + 2 * PAIR * i + WORD)):
            return i
        place = (place + 1) & mask


def _up_to_date_index(entries: int) -> int:
    """The hash index, with the entries added that it lacks. A place holds an entry's position plus one, or 0."""
    n = peek(entries + _LENGTH)
    index: int = peek(entries + memory.INDEX + WORD)
    if index == 0 or _size(index) < HEADER + WORD + 2 * WORD * n:
        n_places = 32
        while n_places < 4 * n:
            n_places *= 2
        index = native("allocate", HEADER + WORD + WORD * n_places, 0)
        poke(index + HEADER, 0)
        _point(entries + memory.INDEX, index)
    places = index + HEADER + WORD
    mask = (_size(index) - HEADER) // WORD - 2
    if peek(index + HEADER) == 0:
        native("zero", places, WORD * (mask + 1))
    keys = peek(entries + memory.ITEMS + WORD) + HEADER
    for i in range(peek(index + HEADER), n):
        place = _hash(peek(keys + 2 * PAIR * i), peek(keys + 2 * PAIR * i + WORD)) & mask
        while peek(places + WORD * place):
            place = (place + 1) & mask
        poke(places + WORD * place, i + 1)
    poke(index + HEADER, n)
    return index


def _moved(block: int) -> int:
    """A block's new address. The old block keeps that in its first word, and joins the list of work by its second."""
    header: int = peek(block)
    if header < 0:
        return -header
    if header & memory.IS_FIXED:
        return block
    copy: int = native("allocate", _size(block), 0)
    native("move", copy, block, _size(block))
    poke(block, -copy)
    poke(block + memory.ORIGIN, peek(context() + memory.WORK))
    poke(context() + memory.WORK, block)
    return copy


def _move_pairs(start: int, stop: int) -> None:
    for pair in range(start, stop, PAIR):
        if peek(pair) & memory.IS_ADDRESS:
            poke(pair + WORD, _moved(peek(pair + WORD)))


def collect() -> None:
    """Copy all that the context leads to into new chunks, and free the old. No function may be running."""
    here = context()
    old_chunks = peek(here + memory.CHUNKS)
    poke(here + memory.CHUNKS, 0)
    poke(here + memory.HEAP_BYTES, 0)
    poke(here + memory.LIMIT, peek(here + memory.FREE))
    _move_pairs(here + memory.SUBJECT, here + memory.DEFERRED + PAIR)

    live_bytes = 0
    while old := peek(here + memory.WORK):
        poke(here + memory.WORK, peek(old + memory.ORIGIN))
        block = -peek(old)
        live_bytes += _size(block)
        if peek(block) & memory.HAS_PAIRS:
            _move_pairs(block + HEADER, block + _size(block))
        elif peek(block) & memory.IS_ARRAY:
            owner = peek(block + memory.ARRAY_OWNER)
            new_owner = _moved(owner)
            poke(block + memory.ARRAY_OWNER, new_owner)
            poke(block + memory.ARRAY_DATA, peek(block + memory.ARRAY_DATA) + new_owner - owner)

    native("release", old_chunks)
    poke(here + memory.CHUNK_BYTES, memory.SMALLEST_CHUNK + 3 * live_bytes)
    poke(here + memory.IS_DUE, 0)
