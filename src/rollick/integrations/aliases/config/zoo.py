"""Another name for `rollick.experiments.config.zoo`."""

import sys

from rollick.experiments.config import zoo

sys.modules[__name__] = zoo
