"""Float models to be quantized, and by how many steps each may differ from LiteRT's result."""

from support.net import Net

INT8_CASES = {}


def case(name, build, steps=0, shape=(1, 7, 6, 19)):
    def model():
        net = Net()
        return net.model(build(net, net.input(*shape)))

    INT8_CASES[name] = (model, steps)


def _padded(net, x):
    return net.op("PAD", x, net.ints([[0, 0], [1, 0], [2, 1], [0, 0]]))


case("conv", lambda n, x: n.conv(x, 37, activation="RELU"))
case(
    "conv of few", lambda n, x: n.conv(x, 5, stride=(2, 2), activation="RELU6"), shape=(1, 9, 8, 3)
)
case("conv dilated", lambda n, x: n.conv(x, 16, (3, 2), dilation=(2, 2), padding="VALID"))
case("conv pointwise", lambda n, x: n.conv(x, 70, (1, 1)), shape=(1, 11, 13, 32))
case("conv pointwise odd", lambda n, x: n.conv(x, 8, (1, 1), activation="RELU_N1_TO_1"))
case("conv pointwise strided", lambda n, x: n.conv(x, 9, (1, 1), (2, 2)), shape=(1, 5, 5, 16))
case("conv to one pixel", lambda n, x: n.conv(x, 21, (7, 6), padding="VALID"))
case("conv padded", lambda n, x: n.conv(_padded(n, x), 4, padding="VALID"))
case("conv in groups", lambda n, x: n.conv(x, 15, groups=3), shape=(1, 5, 4, 12))
case("depthwise", lambda n, x: n.depthwise(x, activation="RELU"))
case("depthwise strided", lambda n, x: n.depthwise(x, stride=(2, 2)), shape=(1, 8, 9, 8))
case("depthwise dilated", lambda n, x: n.depthwise(x, dilation=(2, 2)))
case("depthwise 5x5", lambda n, x: n.depthwise(_padded(n, x), taps=(5, 5), padding="VALID"))
case("depthwise of one row", lambda n, x: n.depthwise(x), shape=(1, 1, 2, 33))
case("depthwise multiplied", lambda n, x: n.depthwise(x, 3))
case("depthwise on one channel", lambda n, x: n.depthwise(x, 8, (4, 5)), shape=(1, 9, 8, 1))
case("dense", lambda n, x: n.dense(x, 23, activation="RELU"), shape=(1, 301))
case("dense rows", lambda n, x: n.dense(x, 40, bias=False, keep_num_dims=True))
for op in ("ADD", "SUB", "MUL"):
    case(op.lower(), lambda n, x, op=op: n.op(op, x, n.depthwise(x), activation="RELU6"))
    case(f"{op.lower()} constant", lambda n, x, op=op: n.op(op, n.weight(19), x))
case("mul by means", lambda n, x: n.op("MUL", x, n.op("MEAN", x, n.ints([3]), keep_dims=True)))
for axes in ([1, 2], [-1], [1, 3]):
    case(f"mean {axes}", lambda n, x, axes=axes: n.op("MEAN", x, n.ints(axes)))
for kind in ("MAX", "AVERAGE"):
    case(kind.lower(), lambda n, x, kind=kind: n.pool(kind, x, (3, 2), activation="RELU6"))
for op in ("RELU", "RELU6"):
    case(op.lower(), lambda n, x, op=op: n.op(op, x))
case("requantize", lambda n, x: n.op("QUANTIZE", n.pool("AVERAGE", x)))
case("pad", _padded)
case("transpose", lambda n, x: n.op("TRANSPOSE", x, n.ints([0, 3, 1, 2])))
case("concatenation", lambda n, x: n.op("CONCATENATION", x, n.conv(x, 2), axis=3))
case("split", lambda n, x: n.op("SPLIT", n.ints(2), x, num_splits=2))
case("tile", lambda n, x: n.op("TILE", x, n.ints([1, 2, 1, 3])))
case("reverse", lambda n, x: n.op("REVERSE_V2", x, n.ints([3])))
case("resize", lambda n, x: n.op("RESIZE_NEAREST_NEIGHBOR", x, n.ints([9, 9])))
case("maximum", lambda n, x: n.op("MAXIMUM", x, n.depthwise(x)))
for op in ("SOFTMAX", "LOGISTIC", "TANH", "HARD_SWISH"):
    case(op.lower(), lambda n, x, op=op: n.op(op, x), steps=1)
case("leaky_relu", lambda n, x: n.op("LEAKY_RELU", x, alpha=0.2), steps=1)
