"""The backends, by the name that a user gives as `backend=`."""

from rollick.sampling.backends.base import Backend
from rollick.sampling.backends.inline import InlineBackend
from rollick.sampling.backends.process import ProcessBackend
from rollick.sampling.backends.ray import RayBackend
from rollick.sampling.backends.thread import ThreadBackend

BACKENDS: dict[str, type[Backend]] = {
    "inline": InlineBackend,
    "thread": ThreadBackend,
    "process": ProcessBackend,
    "ray": RayBackend,
}
