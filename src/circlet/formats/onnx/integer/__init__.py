"""The QOperator and dynamic forms of quantization, which Circlet holds in QDQ form."""
