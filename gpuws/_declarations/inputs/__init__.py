"""What a declaration reads, and whether it has changed since."""
