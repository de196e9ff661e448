"""One module for each cause of lost time. Each has a `find(case)` that returns findings."""
