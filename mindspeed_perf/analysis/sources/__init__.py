"""Run directories and public traces, each read into the same types."""
