"""Follows a job while it runs."""
