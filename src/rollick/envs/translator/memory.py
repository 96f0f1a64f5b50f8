"""How compiled code keeps Python's values in memory.

A value is a *pair* of 64-bit words: a tag that says what it is, and then the value itself or the address of a block.
Every float is held as a float64. A block starts with two words: its size and layout, and its *origin*, which numbers
the Python object that it was loaded from, or is 0.

| Block | After its header |
| --- | --- |
| tuple, instance | a pair for each item or attribute |
| list, deque | pairs for the length, a block of the items, and the `maxlen` |
| dict, set | the same, with keys and values taking turns in the block, then a default factory and a hash index |
| array | the data's owner, the first element's address, whether it is in C order, shape, strides, its own data |
"""

import struct

WORD = 8
PAIR = 16
HEADER = 16
ORIGIN = 8

SIZE_MASK = (1 << 40) - 1
HAS_PAIRS = 1 << 40
IS_ARRAY = 1 << 41
IS_FIXED = 1 << 42
"""Marks a block that never changes, nor does anything that it leads to. The collector leaves it where it is."""

# The lowest three bits of a tag are its category.
CATEGORY_MASK = 7
INTEGER = 1
REAL = 2
TUPLE = 4
BLOCK = 5
IS_ADDRESS = 4

UNSET_TAG = 0
NONE_TAG = 8
CONSTANT_TAG = 16
UNKNOWN_TAG = 24

# The byte offsets of the pairs of lists, deques, dicts and sets.
LENGTH = HEADER
ITEMS = HEADER + PAIR
EXTRA = HEADER + 2 * PAIR
INDEX = HEADER + 3 * PAIR
CONTAINER_BYTES = HEADER + 4 * PAIR
MOST_UNINDEXED = 8
"""A dict or a set with more entries than this has a hash index."""

ARRAY_OWNER = HEADER
ARRAY_DATA = HEADER + WORD
ARRAY_IN_ORDER = HEADER + 2 * WORD
ARRAY_SHAPE = HEADER + 3 * WORD

# The byte offsets in a *context*, which holds all that belongs to one environment.
FREE = 0  # where the next block goes
LIMIT = 8  # the end of the chunk that it goes into
FUEL = 16  # rounds of loops until the next poll
IS_DUE = 24  # whether to collect before the next entry
DEPTH = 32  # of recursive calls
TRACE_LENGTH = 40
SUBJECT = 48  # this and the next three are pairs, and the collector's roots
GLOBALS = 64
RESULT = 80
DEFERRED = 96
FAULT = 112
FAULT_ARGUMENTS = 120  # the address of a tuple
CHUNKS = 128  # the latest chunk, whose first word is the address of the one before
CHUNK_BYTES = 136  # the size of the next
HEAP_BYTES = 144  # of all chunks
STOP = 152  # the address of the flag that ends long loops
SIGNAL = 160  # the exception that a signal handler raised
WORK = 168  # the collector's list of blocks whose contents haven't been moved yet
TRACE = 176  # the lines that a fault has passed through, from the innermost
MOST_TRACED = 10
CONTEXT_BYTES = 256

SMALLEST_CHUNK = 8192
"""Each full chunk costs a collection, and the chunks of a block of environments should fit into the cache."""
MOST_HEAP_BYTES = 1 << 31
ROUNDS_BETWEEN_POLLS = 1 << 20


def real_to_word(number: float) -> int:
    """The bits of a float64, as a signed integer."""
    return int(struct.unpack("q", struct.pack("d", number))[0])


def word_to_real(word: int) -> float:
    """The float64 with these bits."""
    return float(struct.unpack("d", struct.pack("q", word))[0])


def index_bytes(n_entries: int) -> int:
    """The size of a hash index: its header, the number of entries in it, and twice as many places or more."""
    places = 32
    while places < 2 * n_entries:
        places *= 2
    return HEADER + WORD + places * WORD
