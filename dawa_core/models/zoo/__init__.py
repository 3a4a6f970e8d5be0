"""RobustBench's models by name, from a table of facts and without its package."""
