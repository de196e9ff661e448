"""Timers backed by device events, and the registry that holds them."""
