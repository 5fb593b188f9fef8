"""Choosing what the caller leaves open, by measuring on held-out data."""
