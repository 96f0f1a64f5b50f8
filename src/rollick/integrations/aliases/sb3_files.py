"""Another name for `rollick.compat.files`."""

import sys

from rollick.compat import files

sys.modules[__name__] = files
