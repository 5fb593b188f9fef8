"""Quantized operators: exact integer kernels, and their simulation in float32 for training.

At run time every quantized byte is int8. A uint8 one is shifted down by 128 at the border. An int16
tensor is always simulated: it is float32, with values that lie on its grid.
"""
