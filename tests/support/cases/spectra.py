"""Cases of the Fourier transform. Each ends in real numbers."""

from support.cases.table import case


def spectrum(net, shape, lengths):
    return net.op("RFFT2D", net.input(*shape), net.ints(lengths))


for name, shape, lengths in [
    ("short", (1, 3, 1, 16), [1, 16]),
    ("split-and-padded", (1, 2, 1, 100), [1, 128]),
    ("cropped", (1, 5, 11), [4, 8]),
    ("planes", (2, 3, 256), [4, 256]),
]:
    case(
        "RFFT2D",
        name,
        lambda net, shape=shape, lengths=lengths: net.op(
            "COMPLEX_ABS", spectrum(net, shape, lengths)
        ),
    )


def _moved(net):
    z = net.reshape(spectrum(net, (1, 3, 1, 8), [1, 8]), 1, 3, 5)
    z = net.op("TRANSPOSE", z, net.ints([0, 2, 1]))
    net.op(
        "COMPLEX_ABS", net.op("SQUEEZE", net.op("EXPAND_DIMS", z, net.ints(1)), squeeze_dims=[1])
    )


case("COMPLEX_ABS", "after-moves", _moved)
for op in ("REAL", "IMAG"):
    case(op, "planes", lambda net, op=op: net.op(op, spectrum(net, (1, 4, 128), [4, 128])))
