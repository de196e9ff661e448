"""What a run is, and the plumbing that its writers and readers share. Standard library only."""
