"""Time `piece_advantages` on a million rows in 4,000 shuffled pieces, against one `numpy.cumsum` of that length.

python benchmarks/pieces.py
"""

import statistics
import sys
import time

import numpy as np

from rollick.experience.pieces import Piece, piece_advantages

STREAMS, PIECES, LENGTH = 100, 40, 250
LIMIT = 20


def shuffled_pieces(rng, dtype):
    """Every optional column is given. One piece in ten follows a gap, and one row in 200 ends an episode."""
    pieces = []
    for stream in range(STREAMS):
        start = 0
        for _ in range(PIECES):
            start += LENGTH * (rng.random() < 0.1)
            floats = {
                name: rng.normal(size=LENGTH).astype(dtype) for name in ("reward", "value", "next_value", "log_ratio")
            }
            flags = {name: rng.random(LENGTH) < 0.0025 for name in ("terminated", "truncated")}
            pieces.append(Piece(stream, start, **floats, **flags, t=np.arange(start, start + LENGTH)))
            start += LENGTH
    return [pieces[i] for i in rng.permutation(len(pieces))]


def seconds(function, argument):
    """Processor time, which other programs disturb less than the clock."""
    begun = time.process_time()
    function(argument)
    return time.process_time() - begun


def main():
    rng, ratios = np.random.default_rng(0), []
    for dtype in (np.float32, np.float64):
        pieces = shuffled_pieces(rng, dtype)
        column = np.concatenate([piece.reward for piece in pieces])
        piece_advantages(pieces)  # compiles, or loads the kernel
        ours = statistics.median(seconds(piece_advantages, pieces) for _ in range(21))
        cumsum = statistics.median(seconds(np.cumsum, column) for _ in range(21))
        ratios.append(ours / cumsum)
        print(
            f"{dtype.__name__}: {len(column):,} rows in {len(pieces):,} pieces take {ours * 1e3:.1f} ms, "
            f"{ratios[-1]:.1f} times cumsum's {cumsum * 1e3:.2f} ms (limit {LIMIT})"
        )
    return int(max(ratios) >= LIMIT)


if __name__ == "__main__":
    sys.exit(main())
