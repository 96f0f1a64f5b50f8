"""Another name for `rollick.experiments.config.presets`."""

import sys

from rollick.experiments.config import presets

sys.modules[__name__] = presets
