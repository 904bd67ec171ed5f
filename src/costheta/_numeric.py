"""Numeric constants and padding arithmetic that every layer shares."""

# Scores are rounded to 12 decimals, so this is the smallest positive score and difference.
SCORE_RESOLUTION = 1e-12


def round_up(number: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `number`."""
    return -(-number // multiple) * multiple
