"""A comparison of two runs: its sentences and tables, for a terminal and as Markdown."""
