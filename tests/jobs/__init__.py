"""Scripts that the tests launch."""
