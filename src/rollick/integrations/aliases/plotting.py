"""Another name for `rollick.experiments.plotting`."""

import sys

from rollick.experiments import plotting

sys.modules[__name__] = plotting
