"""Another name for `rollick.experiments.playing`."""

import sys

from rollick.experiments import playing

sys.modules[__name__] = playing
