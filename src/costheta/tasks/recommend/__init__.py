"""Neighborhood collaborative filtering on a table of ratings, counts or events."""
