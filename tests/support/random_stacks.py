"""Seeded stacks of image layers, which are widest in the middle, as a backbone's first ones are."""

import random

from support.net import Net

CLASSES = 3


class _Stack:
    def __init__(self, seed):
        self.net, self.random = Net(seed), random.Random(seed)
        self.pick = self.random.choice
        self.is_series = seed % 5 == 4

    def along_rows(self, rows, others):
        """A series of samples lies across an image of one row."""
        return (1, rows) if self.is_series else (rows, others)

    def rows(self, x):
        return x.shape[2 if self.is_series else 1]

    def window(self, x, keeps_shape=False):
        taps, dilation = self.pick([1, 2, 3, 3, 4, 5]), self.pick([1, 1, 1, 2])
        shrinks = not keeps_shape and self.rows(x) > 14
        stride = self.pick([1, 1, 2, 3]) if shrinks else 1
        return {
            "taps": self.along_rows(taps, self.pick([1, 2, 3]) if x.shape[2] > 3 else 1),
            "stride": self.along_rows(stride, self.pick([1, 2]) if shrinks else 1),
            "dilation": self.along_rows(dilation, 1),
            "padding": self.pick(["SAME", "SAME", "VALID"]) if shrinks else "SAME",
            "activation": self.pick([None, "RELU", "RELU6"]),
        }

    def conv(self, x):
        return self.net.conv(x, self.random.randint(9, 20), **self.window(x))

    def depthwise(self, x):
        multiplier = self.pick([1, 2]) if x.shape[-1] < 12 else 1
        return self.net.depthwise(x, multiplier, **self.window(x))

    def pool(self, x):
        window = self.window(x)
        del window["dilation"], window["activation"]
        return self.net.pool(self.pick(["MAX", "AVERAGE"]), x, **window)

    def pad(self, x):
        amounts = self.along_rows([self.pick([0, 1, 3]), self.pick([1, 2, 5])], [0, 1])
        amounts = [[0, 0] if each == 1 else each for each in amounts]
        padded = self.net.op("PAD", x, self.net.ints([[0, 0], *amounts, [0, self.pick([0, 0, 2])]]))
        return self.pick([self.conv, self.pool, self.function])(padded)

    def crop(self, x):
        begin = [0, *(n - 1 for n in self.along_rows(self.pick([1, 2, 3]), 1)), 1]
        steps = [1, *self.along_rows(self.pick([1, 2]) if self.rows(x) > 14 else 1, 1), 1]
        return self.net.op("STRIDED_SLICE", x, *map(self.net.ints, (begin, x.shape, steps)))

    def residual(self, x):
        wide = self.net.conv(x, 24, (1, 1), activation="RELU6")
        wide = self.net.depthwise(wide, **self.window(x, keeps_shape=True))
        return self.net.op("ADD", x, self.net.conv(wide, x.shape[-1], (1, 1)))

    def branches(self, x):
        sides = [self.net.conv(x, n, **self.window(x, keeps_shape=True)) for n in (5, 8)]
        return self.net.op("CONCATENATION", *sides, axis=3)

    def function(self, x):
        return self.net.op(self.pick(["HARD_SWISH", "TANH", "LEAKY_RELU"]), x)

    def scaled(self, x):
        shape = self.pick([x.shape[-1:], (*x.shape[1:3], 1), x.shape])
        return self.net.op("MUL", x, self.net.constant(self.net.rng.uniform(0.5, 1.5, shape)))

    def reshaped(self, x):
        flat = self.net.reshape(
            x, *(size for axis, size in enumerate(x.shape) if size > 1 or not axis)
        )
        return self.net.reshape(self.function(flat), *x.shape)

    def model(self):
        net, images = self.net, self.pick([1, 1, 2])
        sides = self.along_rows(self.random.randint(30, 61), self.random.randint(5, 9))
        if self.pick([False, False, True]):
            x = net.op("TRANSPOSE", net.input(images, 3, *sides), net.ints([0, 2, 3, 1]))
        else:
            x = net.input(images, *sides, self.pick([1, 3]))
        x = net.conv(x, 13, **self.window(x, keeps_shape=True))
        kinds = [self.conv, self.depthwise, self.pool, self.pad, self.crop, self.residual]
        kinds += [self.branches, self.function, self.scaled, self.reshaped]
        for _ in range(self.random.randint(1, 4)):
            x = self.pick(kinds)(x)
        x = net.conv(x, 2, **self.window(x, keeps_shape=True) | {"activation": None})
        return net.model(net.dense(net.reshape(x, images, x.size // images), CLASSES))


def random_stack(seed):
    return _Stack(seed).model()
