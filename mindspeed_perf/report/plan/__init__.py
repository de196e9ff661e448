"""A plan for the terminal, and as JSON."""
