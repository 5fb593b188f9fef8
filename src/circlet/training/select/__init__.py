"""Choosing what trains."""
