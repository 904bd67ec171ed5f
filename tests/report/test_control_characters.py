"""Escaping of text that is printed to a terminal."""

from costheta.report.terminal import escape_control_characters


def test_escape_control_characters_preserves_zero_width_joiner():
    assert escape_control_characters("\x1b]0;\x07\x9b\u202e\udcff क्\u200dष") == (
        "\\x1b]0;\\x07\\x9b\\u202e\\udcff क्\u200dष"
    )
