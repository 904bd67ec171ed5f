"""Any supported source as a `Dataset`, and the choice of its columns."""
