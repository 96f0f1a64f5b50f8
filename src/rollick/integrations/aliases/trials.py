"""Another name for `rollick.experiments.trials`."""

import sys

from rollick.experiments import trials

sys.modules[__name__] = trials
