"""Judges the report on seeded simulated jobs. benchmarks/verdict_accuracy.py states the rules."""
