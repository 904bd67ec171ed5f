"""Compiled loops over CSR rows and inverted indexes."""
