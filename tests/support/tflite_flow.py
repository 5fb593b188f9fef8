"""TFLite files with WHILE and IF, spelled as TensorFlow's converter spells them."""

import numpy as np

from circlet.formats.circle import schema
from circlet.formats.circle.flatbuffer import unpack
from support.circle_files import record
from support.signatures import add_code
from support.streaming import File

FEATURES, UNITS, CLASSES = 3, 4, 2
GRID = (1 / 32, 3)


class FlowFile(File):
    def integer(self, values):
        return self.tensor(np.array(values, np.int32), "INT32")

    def indices(self, *shape):
        return self.tensor(shape, "INT32")

    def left_open(self, tensor, axes):
        made = self.graph.tensors[tensor]
        made.shapeSignature = [-1 if i in axes else size for i, size in enumerate(made.shape)]
        return tensor

    def call(self, name, inputs, outputs, options, **subgraphs):
        self.op(name, inputs, None, options, **subgraphs)
        self.graph.operators[-1].outputs = outputs

    def list_op(self, name, inputs, output):
        code = add_code(self.root, "CUSTOM", f"FlexTensorList{name}")
        made = record("Operator", opcodeIndex=code, inputs=inputs, outputs=[output])
        self.graph.operators.append(made)
        return output

    def dense(self, x, inputs, outputs):
        operands = [x, self.weight(outputs, inputs), self.weight(outputs)]
        return self.op("FULLY_CONNECTED", operands, self.tensor([1, outputs]))

    def int8_dense(self, x, inputs, outputs):
        def steps(size):
            return self.tensor([1, size], "INT8", GRID)

        codes = self.rng.integers(-127, 128, (outputs, inputs)).astype(np.int8)
        shifts = self.rng.integers(-2000, 2000, outputs).astype(np.int32)
        weights = self.tensor(codes, "INT8", (1 / 256, 0))
        bias = self.tensor(shifts, "INT32", (GRID[0] / 256, 0))
        operands = [self.op("QUANTIZE", [x], steps(inputs)), weights, bias]
        y = self.op("FULLY_CONNECTED", operands, steps(outputs))
        return self.op("DEQUANTIZE", [y], self.tensor([1, outputs]))


def _read(f, how, xs, count, following):
    x = f.tensor([1, FEATURES])
    if how == "lists":
        return f.list_op("GetItem", [xs, count, f.integer([-1, FEATURES])], x)
    if how == "update":
        return f.op("GATHER", [xs, count], x)
    begin, end = (f.op("PACK", [each], f.indices(1), valuesCount=1) for each in (count, following))
    return f.op("STRIDED_SLICE", [xs, begin, end, f.integer([1])], x, shrinkAxisMask=1)


def _write(f, how, rows, h, count, following, after):
    if how == "lists":
        return f.list_op("SetItem", [rows, count, h], after)

    def bounds(first, rest):
        return f.op("PACK", [first, f.integer(rest), f.integer(rest)], f.indices(3), valuesCount=3)

    row = f.op("EXPAND_DIMS", [h, f.integer(0)], f.tensor([1, 1, UNITS]))
    if how == "update":
        return f.op("DYNAMIC_UPDATE_SLICE", [rows, row, bounds(count, 0)], after)
    head, tail = (f.left_open(f.tensor([1, 1, UNITS]), [0, 1]) for _ in range(2))
    f.op("SLICE", [rows, f.integer([0] * 3), bounds(count, -1)], head)
    f.op("SLICE", [rows, bounds(following, 0), f.integer([-1] * 3)], tail)
    return f.op("CONCATENATION", [head, row, tail], after)


def recurrent(path, how="splice", steps=5, open_axes=(), int8=False, until_large=False):
    """A plain recurrent layer, and a dense one on the mean of its states.

    `how` is "splice", "update" or "lists", and changes neither the weights nor the results."""
    f = FlowFile()

    def carries():
        shapes = ([steps, 1, UNITS], [steps, 1, FEATURES])
        series = [f.tensor([], "VARIANT") if how == "lists" else f.tensor(s) for s in shapes]
        return [f.indices(), f.indices(), f.tensor([1, UNITS]), *series]

    def filled(*sizes):
        shape = f.op("PACK", sizes, f.indices(len(sizes)), valuesCount=len(sizes))
        zero = f.tensor(np.zeros((), np.float32))
        return f.op("FILL", [shape, zero], f.tensor([steps, 1, UNITS][-len(sizes) :]))

    main = f.subgraph()
    x = f.left_open(f.tensor([1, steps, FEATURES]), open_axes)
    shape = f.op("SHAPE", [x], f.indices(3), outType=schema.TYPE_CODES[np.dtype("int32")])
    batch, length = (f.op("GATHER", [shape, f.integer(axis)], f.indices()) for axis in (0, 1))
    xs = f.op("TRANSPOSE", [x, f.integer([1, 0, 2])], f.tensor([steps, 1, FEATURES]))
    item = f.integer([-1, UNITS])
    if how == "lists":
        xs = f.list_op("FromTensor", [xs, f.integer([-1, FEATURES])], f.tensor([], "VARIANT"))
        rows = f.list_op("Reserve", [item, length], f.tensor([], "VARIANT"))
    else:
        rows = filled(length, batch, f.integer(UNITS))
    firsts, lasts = [f.integer(0), length, filled(batch, f.integer(UNITS)), rows, xs], carries()
    f.call("WHILE", firsts, lasts, "WhileOptions", condSubgraphIndex=1, bodySubgraphIndex=2)
    rows = lasts[3]
    if how == "lists":
        rows = f.list_op("Stack", [rows, item], f.tensor([steps, 1, UNITS]))
    mean = f.op("MEAN", [rows, f.integer([0])], f.tensor([1, UNITS]))
    main.inputs, main.outputs = [x], [f.dense(mean, UNITS, CLASSES)]

    cond = f.subgraph()
    cond.inputs = carries()
    compared = cond.inputs[:2]
    if until_large:
        total = f.op("SUM", [cond.inputs[2], f.integer([0, 1])], f.tensor([]))
        compared = [total, f.tensor(np.ones((), np.float32))]
    cond.outputs = [f.op("LESS", compared, f.tensor([], "BOOL"))]

    body = f.subgraph()
    count, length, h, rows, xs = body.inputs = carries()
    following = f.op("ADD", [count, f.integer(1)], f.indices())
    dense = f.int8_dense if int8 else f.dense
    terms = [dense(_read(f, how, xs, count, following), FEATURES, UNITS), dense(h, UNITS, UNITS)]
    h = f.op("TANH", [f.op("ADD", terms, f.tensor([1, UNITS]))], f.tensor([1, UNITS]))
    after = f.tensor([], "VARIANT") if how == "lists" else f.tensor([steps, 1, UNITS])
    body.outputs = [following, length, h, _write(f, how, rows, h, count, following, after), xs]
    return f.write(path)


def branching(path, fixed=None):
    """Where the first input is positive, a dense layer on its root; elsewhere another one."""
    f = FlowFile()
    main = f.subgraph()
    x, y = f.tensor([1, FEATURES]), f.tensor([1, CLASSES])
    first = f.op("SLICE", [x, f.integer([0, 0]), f.integer([1, 1])], f.tensor([1, 1]))
    holds = f.op("GREATER", [first, f.tensor(np.zeros((), np.float32))], f.tensor([1, 1], "BOOL"))
    if fixed is not None:
        holds = f.tensor(np.array(fixed), "BOOL")
    scaled = f.op("MUL", [first, f.tensor(np.float32([1, 2, 3]))], f.tensor([1, FEATURES]))
    operands = [holds, scaled, f.dense(x, FEATURES, FEATURES)]
    f.call("IF", operands, [y], "IfOptions", thenSubgraphIndex=1, elseSubgraphIndex=2)
    main.inputs, main.outputs = [x], [y]
    for takes_root in (True, False):
        side = f.subgraph()
        scaled, hidden = side.inputs = [f.tensor([1, FEATURES]), f.tensor([1, FEATURES])]
        if takes_root:
            root = f.op("SQRT", [scaled], f.tensor([1, FEATURES]))
            hidden = f.op("MUL", [hidden, root], f.tensor([1, FEATURES]))
        side.outputs = [f.dense(hidden, FEATURES, CLASSES)]
    return f.write(path)


def operators_of(path):
    """Those of each subgraph, as the file has them."""
    root = unpack(path.read_bytes())
    names = [schema.OPERATOR_NAMES[schema.operator_code(code)] for code in root.operatorCodes]
    return [[names[op.opcodeIndex] for op in each.operators or ()] for each in root.subgraphs]
