"""Another name for `rollick.experiments.config.envs`."""

import sys

from rollick.experiments.config import envs

sys.modules[__name__] = envs
