"""Validation of user input, and its conversion to the layouts that the engine reads."""
