"""Runs over a data set: their plan, their folder on disk, and their tables."""
