"""A tiny ONNX language model, with the operators and names that onnxruntime-genai writes."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

MICROSOFT = "com.microsoft"
EPSILON = 1e-5


@dataclass(frozen=True)
class Decoder:
    """A Llama with tied embeddings. Its float and 4-bit files hold the same weights."""

    vocabulary: int = 96
    layers: int = 2
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 16
    mlp: int = 96
    positions: int = 256
    int4: bool = False
    block: int = 32
    accuracy_level: int = 0
    """Real files say 4, at which onnxruntime rounds activations and is 0.5 % off."""
    logit_cap: float = 0.0
    seed: int = 0

    @property
    def width(self) -> int:
        return self.heads * self.head_size


def write_decoder(path: Path, *, external: bool = False, **settings) -> Path:
    """Writes `Decoder(**settings)`; if `external`, with its weights in `<path>.data`."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    model = _Writer(Decoder(**settings)).model()
    location = f"{path.name}.data"
    path.with_name(location).unlink(missing_ok=True)  # onnx would append to it
    onnx.save(model, path, save_as_external_data=external, location=location, size_threshold=64)
    return path


def reference_logits(path: Path, ids: np.ndarray) -> np.ndarray:
    """onnxruntime's logits (N, T, vocabulary) for ids (N, T), with no padding and no past."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    ids = np.asarray(ids, np.int64)
    count, length = ids.shape
    feeds = {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "position_ids": np.tile(np.arange(length), (count, 1)),
    }
    for value in session.get_inputs():
        if value.name.startswith("past_key_values"):
            _, heads, _, size = value.shape
            size = size if isinstance(size, int) else _head_size(path)
            dtype = np.float16 if "float16" in value.type else np.float32
            feeds[value.name] = np.zeros((count, heads, 0, size), dtype)
    used = {value.name: feeds[value.name] for value in session.get_inputs()}
    return session.run(["logits"], used)[0]


def _head_size(path: Path) -> int:
    graph = onnx.load(str(path), load_external_data=False).graph
    return 2 * next(t.dims[1] for t in graph.initializer if t.name == "cos_cache")


class _Writer:
    def __init__(self, sizes: Decoder) -> None:
        self.sizes = sizes
        self.random = np.random.default_rng(sizes.seed)
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[TensorProto] = []
        self.constants: set[str] = set()

    def model(self) -> onnx.ModelProto:
        s = self.sizes
        lengths = self.lengths()
        self.rotary_tables()
        self.matrix("lm_head.MatMul.weight", s.vocabulary, s.width)
        residual = self.embedding()
        x = self.node(
            "SimplifiedLayerNormalization",
            "/model/layers.0/input_layernorm/LayerNorm",
            [residual, self.gain("model.layers.0.input_layernorm")],
            ["/model/layers.0/input_layernorm/output_0"],
            epsilon=EPSILON,
            axis=-1,
            stash_type=1,
        )
        for layer in range(s.layers):
            x = self.attention(layer, x, lengths)
            x, residual = self.skip_norm(layer, "post_attention_layernorm", residual, x)
            x = self.mlp(layer, x)
            norm = "input_layernorm" if layer + 1 < s.layers else "final_norm_layernorm"
            x, residual = self.skip_norm(layer + 1, norm, residual, x)
        scores = "/lm_head/MatMul/output_0" if s.logit_cap else "logits"
        self.product("/lm_head", "lm_head.MatMul.weight", x, s.vocabulary, s.width, scores)
        if s.logit_cap:
            cap = self.initializer("cap", np.float32([s.logit_cap]))
            curve = self.node(
                "Tanh", "/lm_head/Tanh", [self.node("Div", "/lm_head/Div", [scores, cap])]
            )
            self.node("Mul", "/lm_head/Mul", [curve, cap], ["logits"])

        value = helper.make_tensor_value_info
        tokens = ["batch_size", "sequence_length"]
        inputs = [
            value("input_ids", TensorProto.INT64, tokens),
            value("attention_mask", TensorProto.INT64, ["batch_size", "total_sequence_length"]),
            *self.caches("past_key_values", "past_sequence_length"),
        ]
        outputs = [
            value("logits", TensorProto.FLOAT, [*tokens, s.vocabulary]),
            *self.caches("present", "total_sequence_length"),
        ]
        graph = helper.make_graph(self.nodes, "main_graph", inputs, outputs, self.initializers)
        opsets = [helper.make_opsetid("", 22), helper.make_opsetid(MICROSOFT, 1)]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=10, producer_name="onnxruntime-genai"
        )

    def caches(self, prefix: str, length: str) -> list[onnx.ValueInfoProto]:
        shape = ["batch_size", self.sizes.kv_heads, length, "kv_cache_dim"]
        return [
            helper.make_tensor_value_info(f"{prefix}.{layer}.{kind}", TensorProto.FLOAT, shape)
            for kind in ("key", "value")
            for layer in range(self.sizes.layers)
        ]

    def node(self, op: str, name: str, inputs: list[str], outputs=None, **attributes) -> str:
        outputs = outputs or [f"{name}/output_0"]
        self.nodes.append(helper.make_node(op, inputs, outputs, name, **attributes))
        return outputs[0]

    def initializer(self, name: str, values: np.ndarray) -> str:
        self.initializers.append(numpy_helper.from_array(np.ascontiguousarray(values), name))
        return name

    def integers(self, values: int | list[int]) -> str:
        name = f"/model/constants/INT64/{values}"
        if name not in self.constants:
            self.constants.add(name)
            tensor = numpy_helper.from_array(np.array(values, np.int64))
            self.node("Constant", f"/model/constant_nodes/INT64/{values}", [], [name], value=tensor)
        return name

    def lengths(self) -> list[str]:
        """Each sample's last position, and the number of positions."""
        at = "/model/attn_mask_reformat/attn_mask_subgraph"
        one = self.integers([1])
        sums = self.node("ReduceSum", f"{at}/ReduceSum", ["attention_mask", one], keepdims=0)
        last = self.node("Sub", f"{at}/Sub", [sums, one])
        last = self.node("Cast", f"{at}/Sub/Cast", [last], to=TensorProto.INT32)
        shape = self.node("Shape", f"{at}/Shape", ["attention_mask"])
        total = self.node("Gather", f"{at}/Gather", [shape, self.integers(1)], axis=0)
        return [last, self.node("Cast", f"{at}/Gather/Cast", [total], to=TensorProto.INT32)]

    def rotary_tables(self) -> None:
        size = self.sizes.head_size
        angles = np.outer(np.arange(self.sizes.positions), 1e4 ** -(np.arange(0, size, 2) / size))
        self.initializer("cos_cache", np.cos(angles).astype(np.float32))
        self.initializer("sin_cache", np.sin(angles).astype(np.float32))

    def gain(self, module: str) -> str:
        values = self.random.uniform(0.7, 1.3, self.sizes.width)
        return self.initializer(f"{module}.weight", values.astype(np.float32))

    def matrix(self, name: str, outputs: int, inputs: int) -> None:
        block = self.sizes.block
        codes = self.random.integers(0, 16, (outputs, inputs // block, block), np.uint8)
        signs = self.random.choice([-1, 1], codes.shape[:2])
        scales = signs * self.random.uniform(0.5, 1.5, signs.shape) / (4.6 * inputs**0.5)
        scales = scales.astype(np.float32)
        if self.sizes.int4:
            self.initializer(f"{name}_Q4", codes[..., 0::2] | codes[..., 1::2] << 4)
            self.initializer(f"{name}_scales", scales)
        else:
            weights = (codes.astype(np.float32) - 8) * scales[..., None]
            self.initializer(name, weights.reshape(outputs, inputs).T)

    def embedding(self) -> str:
        s, at, table = self.sizes, "/model/embed_tokens", "lm_head.MatMul.weight"
        if not s.int4:
            rows = self.node("Transpose", f"{at}/Transpose", [table], perm=[1, 0])
            return self.node("Gather", f"{at}/Gather", [rows, "input_ids"])
        shape = self.integers([s.vocabulary, s.width // 2])
        rows = self.node("Reshape", f"{at}/Reshape", [f"{table}_Q4", shape])
        return self.node(
            "GatherBlockQuantized",
            f"{at}/GatherBlockQuantized",
            [rows, "input_ids", f"{table}_scales"],
            domain=MICROSOFT,
            bits=4,
            block_size=s.block,
            gather_axis=0,
            quantize_axis=1,
        )

    def product(self, at: str, weight: str, x: str, outputs: int, inputs: int, y: str) -> str:
        if not self.sizes.int4:
            return self.node("MatMul", f"{at}/MatMul", [x, weight], [y])
        return self.node(
            "MatMulNBits",
            f"{at}/MatMul_Q4",
            [x, f"{weight}_Q4", f"{weight}_scales"],
            [y],
            domain=MICROSOFT,
            K=inputs,
            N=outputs,
            accuracy_level=self.sizes.accuracy_level,
            bits=4,
            block_size=self.sizes.block,
        )

    def linear(self, layer: int, module: str, x: str, outputs: int, inputs: int) -> str:
        at = f"/model/layers.{layer}/{module.replace('.', '/')}"
        weight = f"model.layers.{layer}.{module}.MatMul.weight"
        self.matrix(weight, outputs, inputs)
        return self.product(at, weight, x, outputs, inputs, f"{at}/MatMul/output_0")

    def attention(self, layer: int, x: str, lengths: list[str]) -> str:
        s, at = self.sizes, f"/model/layers.{layer}/attn/GroupQueryAttention"
        packed = (s.heads + 2 * s.kv_heads) * s.head_size
        qkv = self.linear(layer, "attn.qkv_proj", x, packed, s.width)
        past = [f"past_key_values.{layer}.{kind}" for kind in ("key", "value")]
        mixed = self.node(
            "GroupQueryAttention",
            at,
            [qkv, "", "", *past, *lengths, "cos_cache", "sin_cache", "", "", ""],
            [f"{at}/output_0", f"present.{layer}.key", f"present.{layer}.value"],
            domain=MICROSOFT,
            num_heads=s.heads,
            kv_num_heads=s.kv_heads,
            scale=s.head_size**-0.5,
            local_window_size=-1,
            softcap=0.0,
            do_rotary=1,
            rotary_interleaved=0,
        )
        return self.linear(layer, "attn.o_proj", mixed, s.width, s.width)

    def mlp(self, layer: int, x: str) -> str:
        s, at = self.sizes, f"/model/layers.{layer}/mlp"
        gate = self.linear(layer, "mlp.gate_proj", x, s.mlp, s.width)
        up = self.linear(layer, "mlp.up_proj", x, s.mlp, s.width)
        sigmoid = self.node("Sigmoid", f"{at}/act_fn/Sigmoid", [gate])
        silu = self.node("Mul", f"{at}/act_fn/Mul", [gate, sigmoid])
        gated = self.node("Mul", f"{at}/Mul", [silu, up])
        return self.linear(layer, "mlp.down_proj", gated, s.width, s.mlp)

    def skip_norm(self, layer: int, norm: str, residual: str, x: str) -> tuple[str, str]:
        """The normalized sum, and the sum itself."""
        at = f"/model/layers.{layer}/{norm}"
        outputs = [f"{at}/output_0", "", "", f"{at}/output_3"]
        self.node(
            "SkipSimplifiedLayerNormalization",
            f"{at}/SkipLayerNorm",
            [residual, x, self.gain(f"model.layers.{layer}.{norm}")],
            outputs[:1] if layer == self.sizes.layers else outputs,
            domain=MICROSOFT,
            epsilon=EPSILON,
        )
        return outputs[0], outputs[3]
