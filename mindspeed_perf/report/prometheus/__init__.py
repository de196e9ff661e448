"""Metrics for Prometheus. The alert rules and the Grafana dashboard lie here too, for the wheel."""
