"""Plain sentences built from measured values, for pages, reports and the terminal alike."""
