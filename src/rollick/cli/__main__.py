"""Runs the command for `python -m rollick.cli`."""

import sys

from rollick.cli import main

if __name__ == "__main__":
    sys.exit(main())
