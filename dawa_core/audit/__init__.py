"""The audit: inspect the model, adapt to it, attack the survivors stage by stage, and explain."""
