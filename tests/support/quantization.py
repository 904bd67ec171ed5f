"""Inputs for which the int8 error bounds are tight."""

import numpy as np


def make_worst_case_quantization_rows(dimension_count, max_code):
    """Return 64 rows whose quantization errors are nearly parallel to the rows themselves."""
    rows = np.random.default_rng(1).integers(max_code - 6, max_code - 1, (64, dimension_count))
    rows = rows + 0.49  # rounded down
    rows[32:] += 0.02  # rounded up
    rows[:, 0] = max_code  # makes the scale 1
    return rows
