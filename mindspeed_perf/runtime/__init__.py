"""The training process: the session, its features, and what they time and record with."""
