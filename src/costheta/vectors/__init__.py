"""The public vector formulas and searches."""
