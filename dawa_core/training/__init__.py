"""Objectives, recipes and the training loop."""
