"""Asks a running job for a kernel trace, through its run directory."""
