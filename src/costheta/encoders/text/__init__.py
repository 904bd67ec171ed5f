"""Encode text as sparse lexical vectors."""
