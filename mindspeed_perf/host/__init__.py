"""The host: core binding, logging and system facts."""
