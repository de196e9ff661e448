"""Helpers for users' own code. They work with or without the patch."""
