"""One training step: its losses, its targets and its plan."""
