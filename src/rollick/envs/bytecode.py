"""The constants in a function's bytecode, which versions of Python keep in different places."""

import dis
import types

INLINE_CONSTANTS = frozenset(
    dis.opmap[name] for name in ("LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT") if name in dis.opmap
)
"""Since Python 3.14: the opcodes that load a constant, such as 2, which `co_consts` may not have."""


def constants_of(code: types.CodeType) -> list[object]:
    """The constants that some code is written with, each once."""
    inline = [step.argval for step in dis.get_instructions(code) if step.opcode in INLINE_CONSTANTS]
    constants = list(code.co_consts)
    for value in inline:
        if not any(value is known for known in constants):  # such constants are singletons, and 1 isn't 1.0
            constants.append(value)
    return constants
