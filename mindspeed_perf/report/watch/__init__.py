"""What `watch` shows: a live screen, plain lines for a log, and a page that is kept fresh."""
