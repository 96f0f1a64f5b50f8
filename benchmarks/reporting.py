"""Markdown tables of measurements, whose figures have two significant digits."""

import math
import statistics


def figure(value):
    """A number with two significant digits, as in 38,000, 12, 3.0 and 0.25."""
    if not math.isfinite(value):
        return str(value)
    rounded = f"{value:.1e}"
    exponent = int(rounded.partition("e")[2])
    return f"{float(rounded):,.{max(0, 1 - exponent)}f}"


def median(results, key="rate"):
    return statistics.median(result[key] for result in results)


def ratios(above, below, key="rate"):
    """The ratio of each turn's two results."""
    return [a[key] / b[key] for a, b in zip(above, below, strict=True)]


def with_range(values, unit="x"):
    """The median, with the least and the greatest, as in "3.3x (3.0 to 3.6)"."""
    return f"{figure(statistics.median(values))}{unit} ({figure(min(values))} to {figure(max(values))})"


def print_table(heading, header, rows, note=None):
    """Print a table under a heading, unless it has no rows. A short row is filled with empty cells."""
    if not rows:
        return
    print(f"\n### {heading}\n")
    for row in [header, ["---"] * len(header), *rows]:
        cells = [*row, *[""] * (len(header) - len(row))]
        print("|" + "".join(f" {cell} |" if cell else " |" for cell in cells), flush=True)
    if note:
        print(f"\n{note}", flush=True)
