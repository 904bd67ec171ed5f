"""Compiled loops. No other package imports Numba.

A kernel releases the GIL, allocates nothing and writes into arrays that the caller provides.
"""
