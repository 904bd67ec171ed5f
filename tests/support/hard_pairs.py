"""Vector pairs with known cosines that are numerically difficult, or invalid."""

import json

import numpy as np
import pytest

from tests.support.paths import DATA_DIRECTORY

HARD_PAIRS = json.loads((DATA_DIRECTORY / "hard_pairs.json").read_text())

_ERROR_PATTERN = r"all zeros|NaN or infinite|dimension counts differ"


def load_hard_pair(case):
    def parse_vector(values):
        values = [float(value) if isinstance(value, str) else value for value in values]
        return np.array(values * case.get("repeat", 1), case["dtype"])

    return parse_vector(case["a"]), parse_vector(case["b"])


def check_hard_pair(case, compute_score, narrow_tolerance=1e-12):
    """Check `compute_score` on `case`. `narrow_tolerance` applies to dtypes under 8 bytes."""
    left, right = load_hard_pair(case)
    expected = case["expected"]
    if expected == "error":
        with pytest.raises(ValueError, match=_ERROR_PATTERN):
            compute_score(left, right)
    elif expected in (1, -1):
        assert compute_score(left, right) == expected
    else:
        tolerance = 1e-12 if left.itemsize == 8 else narrow_tolerance
        assert abs(float(compute_score(left, right)) - expected) <= tolerance
