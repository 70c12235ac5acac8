"""A DataLoader's worker processes, and what passes between them and the loop."""
