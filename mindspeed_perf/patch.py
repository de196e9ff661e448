"""Instruments Megatron."""
