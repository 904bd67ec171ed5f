"""Record linkage: typed comparison of columns, and decisions from their combined evidence."""
