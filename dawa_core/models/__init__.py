"""Architectures, the defense file, and the bundled defenses."""
