"""Another name for `rollick.experiments.config.plan`."""

import sys

from rollick.experiments.config import plan

sys.modules[__name__] = plan
