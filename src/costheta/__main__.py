"""Runs the command, for `python -m costheta`."""

from costheta.cli import main

main()
