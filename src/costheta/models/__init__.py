"""Resolve and run pretrained models, and cache their embeddings."""
