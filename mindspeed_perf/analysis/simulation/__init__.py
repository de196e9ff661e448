"""Steps as a graph of events that can be run again with some durations changed."""
