"""Decode images, and encode them with the built-in descriptor or a model."""
