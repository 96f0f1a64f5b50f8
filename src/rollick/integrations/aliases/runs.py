"""Another name for `rollick.experiments.runs`."""

import sys

from rollick.experiments import runs

sys.modules[__name__] = runs
