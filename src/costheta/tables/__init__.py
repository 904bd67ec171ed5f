"""In-memory tables: frame conversion, column lookup, type coercion and filters."""
