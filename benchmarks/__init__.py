"""Circlet measured beside other training frameworks. See docs/reference/performance.md."""
