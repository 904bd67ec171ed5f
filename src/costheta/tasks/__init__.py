"""The high-level tasks, each from input sources to a result table."""
