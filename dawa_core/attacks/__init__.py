"""Attacks: the losses, the one gradient loop, and running or tracing them."""
