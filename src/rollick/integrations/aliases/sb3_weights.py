"""Another name for `rollick.compat.weights`."""

import sys

from rollick.compat import weights

sys.modules[__name__] = weights
