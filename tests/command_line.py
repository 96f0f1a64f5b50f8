"""Running the command line in the test's own process."""

import shlex

from rollick.cli import main


def run_line(capsys, line, status=0):
    """Assert that a command ends with this status. Returns its errors if it fails, and else its output."""
    found = main(shlex.split(line))
    printed = capsys.readouterr()
    assert found == status, printed.err
    return printed.err if status else printed.out
