"""ONNX's QDQ form: float operators between QuantizeLinear and DequantizeLinear nodes."""
