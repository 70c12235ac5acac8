"""Samples that cannot be loaded, or not be put together into a batch."""
