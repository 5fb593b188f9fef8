"""A run of many steps: its batches, its rates and its checkpoints."""
