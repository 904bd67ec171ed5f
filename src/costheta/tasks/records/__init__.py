"""Row encoding, scoring and search, shared by `match`, `dedupe` and `cluster`."""
