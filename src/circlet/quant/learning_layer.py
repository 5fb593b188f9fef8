"""A quantized layer that depends on a weight in training, computed in integers."""

from collections.abc import Sequence
from dataclasses import dataclass

from circlet.analysis.quantized import quantized_operands
from circlet.ir import FLOAT32, Node, Tensor, is_byte
from circlet.ops import traits_of
from circlet.ops.activation import ACTIVATION, activate, activation_of
from circlet.ops.builder import Builder
from circlet.ops.quantized import dequantize
from circlet.quant.fixed_point import Grid
from circlet.quant.integer.operators import has_integer_terms, integer_layer, rescales_exactly
from circlet.quant.integer.trained import Share, shares_of


def takes_integers(node: Node) -> bool:
    is_layer = traits_of(node.op).integer_form == "layer" and quantized_operands(node)
    return bool(is_layer) and is_byte(node.output) and has_integer_terms(node)


@dataclass(frozen=True)
class _Part:
    """A share of the layer, with what it reads."""

    share: Share
    x: Tensor
    real_x: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class LearningLayer:
    g: Builder
    node: Node
    parts: list[_Part]

    @classmethod
    def of(
        cls, g: Builder, node: Node, x: Tensor, reals: Sequence[Tensor | None], is_last: bool
    ) -> "LearningLayer | None":
        """`x` is the data as bytes, and `reals` are all the inputs as real values."""
        real_x, filters, bias = (*reals, None)[:3]
        assert real_x and filters
        traits = traits_of(node.op)
        is_depthwise = traits.linear == "depthwise"
        shares = shares_of(g, filters, traits.channel_axis or 0)
        if shares is None or (is_last and is_depthwise):  # that kernel gives no sums
            return None
        parts = []
        for share in shares:
            own = share.channels.start, share.channels.stop
            own_bias = None
            if bias and bias.size:
                own_bias = g.slice(g.reshape(bias, (bias.size,)), -1, *own)
            if is_depthwise and len(shares) > 1:  # only these channels are saved for the gradient
                own_x = g.slice(x, -1, *own)
                own_real = g.emit(
                    "straight_through", dequantize(g, own_x), g.slice(real_x, -1, *own)
                )
                parts.append(_Part(share, own_x, own_real, own_bias))
            else:
                parts.append(_Part(share, x, real_x, own_bias))
        return cls(g, node, parts)

    def _products(self, part: _Part, bias: Tensor | None) -> Tensor:
        attrs = {**self.node.attrs, ACTIVATION: "NONE"}
        return self.g.emit(self.node.op, part.real_x, part.share.real, bias, **attrs)

    def stand_in(self) -> Tensor:
        return self.g.concatenate([self._products(part, part.bias) for part in self.parts], -1)

    def in_bytes(self) -> Tensor:
        g, node, results = self.g, self.node, []
        for part in self.parts:
            grids = Grid.of(part.x), Grid.of(node.output)
            terms = part.share.terms(g, part.bias, grids, rescales_exactly(node))
            results.append(integer_layer(g, node, part.x, part.share.codes, *terms))
        return g.concatenate(results, -1)

    def in_reals(self) -> Tensor:
        """A last layer's sums are not rounded, since its range may widen."""
        g, results = self.g, []
        for part in self.parts:
            sums = g.cast(integer_layer(g, self.node, part.x, part.share.codes), FLOAT32)
            exact = g.mul(sums, g.affine(part.share.scales, Grid.of(part.x).scale))
            products = g.emit("straight_through", exact, self._products(part, None))
            results.append(g.add(products, part.bias) if part.bias else products)
        return activate(g, g.concatenate(results, -1), activation_of(self.node))
