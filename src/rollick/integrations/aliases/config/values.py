"""Another name for `rollick.experiments.config.values`."""

import sys

from rollick.experiments.config import values

sys.modules[__name__] = values
