"""What stops a rank outright: its loader, the garbage collector, and work on its host."""
