"""`Collection`: a searchable table, stored as immutable segments and a mask of live rows."""
