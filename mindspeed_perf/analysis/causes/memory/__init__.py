"""Memory that leaks, fragments or runs out."""
