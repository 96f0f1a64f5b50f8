"""A worker's pulse: three int64 numbers that say what it is doing, even while it can't answer.

The worker writes them as it goes. Its parent reads them to tell which environment hung or crashed.
"""

from typing import NamedTuple

from rollick.envs.driver import IDLE, PULSE_ENV

PULSE_HEARTBEAT = 2
"""The index of a pulse's last number. The driver writes the two before it, at PULSE_ENV and PULSE_COUNT."""
PULSE_BYTES = 24


class PulseReading(NamedTuple):
    """The numbers of a pulse at one moment, in their order."""

    called_env: int  # the index of the environment that is being called, or IDLE
    call_count: int  # it rises between two calls to the same environment
    heartbeat: int  # it rises for as long as the worker's process runs at all


def local_pulse() -> memoryview:
    """An idle worker's pulse, in this process's own memory."""
    pulse = memoryview(bytearray(PULSE_BYTES)).cast("q")
    pulse[PULSE_ENV] = IDLE
    return pulse
