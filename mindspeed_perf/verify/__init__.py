"""Runs a user's launch command with the package off and on, and compares the runs."""
