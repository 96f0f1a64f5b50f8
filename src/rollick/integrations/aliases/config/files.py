"""Another name for `rollick.experiments.config.files`."""

import sys

from rollick.experiments.config import files

sys.modules[__name__] = files
