"""Quantized models: calibration, and the way back from float masters."""
