"""Encoders, which convert texts, images and vector columns to vectors."""
