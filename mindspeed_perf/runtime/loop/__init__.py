"""Turns the calls of Megatron's loop into the signals that features listen to."""
