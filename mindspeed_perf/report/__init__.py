"""From numbers to the terminal, JSON, HTML and Perfetto."""
