"""Quantized operators: exact integer kernels, and their simulation in float32 for training.

At run time every quantized tensor is int8. A uint8 one is shifted down by 128 at the border.
"""
