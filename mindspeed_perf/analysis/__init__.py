"""From a run directory to numbers. Imports neither torch nor Megatron."""
