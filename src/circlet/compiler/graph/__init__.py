"""The stages that turn one graph of primitives into another."""
