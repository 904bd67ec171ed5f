"""Sparse rows, their inverted indexes, and the formulas and products on them."""
