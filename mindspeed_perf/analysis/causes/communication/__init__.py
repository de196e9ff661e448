"""Transfers and syncs that are slow, or that no compute hides."""
