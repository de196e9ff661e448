"""Device memory: readings, cleaning, and the policy that decides when to clean."""
