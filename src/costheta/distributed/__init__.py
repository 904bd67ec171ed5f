"""Blockwise searches over shards, on a Dask cluster or in this process."""
