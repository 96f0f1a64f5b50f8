"""Stored actions reach environments clipped."""

import numpy as np

from rollick.kernels.actions import clip_rows
from rollick.kernels.attaching import attach


def test_the_chosen_rows_are_clipped_to_their_own_limits_and_stay_as_stored():
    records = np.zeros((2, 2, 16), np.uint8)
    stored = records.reshape(4, 16)[:, 4:12].view(np.float32)
    stored[:] = [[-3, -3], [9, 9], [0.5, 7], [2, -1e30]]
    before = records.copy()
    out = np.empty((3, 2, 1), np.float32)
    rows = np.array([3, 0, 2])
    offset = 4
    limits = np.array([[-1, -np.inf], [1, 5]])
    attached = attach(clip_rows, (records, offset, limits), rows, out)
    attached(rows, out)
    np.testing.assert_array_equal(out[..., 0], np.float32([[1, -1e30], [-1, -3], [0.5, 5]]))
    np.testing.assert_array_equal(records, before)
