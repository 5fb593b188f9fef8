"""circle2circle's flags, each with the rewrite that it names or the reason that it has none."""

from collections.abc import Callable, Collection, Mapping, Sequence

from circlet.analysis.layers import with_graph
from circlet.compat.luci import layout, opaque, rules
from circlet.compat.luci.rules import FC, after, when
from circlet.ir import Model, Node
from circlet.ops import COMPOSITES
from circlet.ops.activation import FUSABLE_ACTIVATIONS
from circlet.passes import chains, cleanup, fusion, pads, patterns, transposes
from circlet.passes.editor import Editor, Pass, Rule, sweeping
from circlet.tools.optimize import rewrite

Rewrite = Callable[[Editor], int]

# Operators that Circlet cannot run, by flag. Where two flags fit a node, the first wins.
RESOLVERS: dict[str, tuple[str, opaque.Resolver]] = {
    "fold_add_v2": ("CUSTOM:AddV2", opaque.fold_add_v2),
    "fold_densify": ("DENSIFY", opaque.fold_densify),
    "fold_sparse_to_dense": ("SPARSE_TO_DENSE", opaque.fold_sparse_to_dense),
    "resolve_customop_add": ("CUSTOM:AddV2", opaque.add),
    "resolve_customop_batchmatmul": ("CUSTOM:BatchMatMulV2", opaque.batch_matmul),
    "resolve_customop_matmul": ("CUSTOM:MatMul", opaque.matmul),
    "resolve_customop_max_pool_with_argmax": (
        "CUSTOM:MaxPoolWithArgmax",
        opaque.max_pool_with_argmax,
    ),
    "resolve_customop_splitv": ("CUSTOM:SplitV", opaque.split_v),
    "resolve_former_customop": ("CUSTOM:BroadcastTo", opaque.broadcast_to),
}

DEAD_CODE = Pass("dead-code", "", Editor.remove_dead_nodes)


def _on(ops: str | Sequence[str], rule: Rule) -> Rewrite:
    return sweeping(([ops] if isinstance(ops, str) else ops, rule))


def _into(layer: str, *ops: str) -> Rewrite:
    return _on(ops, after(layer, fusion.fold_scale_or_shift))


def _keeps_shape(e: Editor, node: Node) -> bool:
    return bool(node.operands and node.outputs) and node.operands[0].shape == node.output.shape


def _changes_shape(e: Editor, node: Node) -> bool:
    return not _keeps_shape(e, node)


def _relu6_from_minimum_and(other: str) -> Rewrite:
    return sweeping(
        ([other], after("MINIMUM", patterns.relu6)), (["MINIMUM"], after(other, patterns.relu6))
    )


def _cancel_transposes(e: Editor) -> int:
    return chains.PASS.run(e) + transposes.PASS.run(e)


# In the order in which they run: patterns come before the rewrites that would take them apart.
REWRITES: dict[str, Rewrite] = {
    "fold_cast": _on("CAST", rules.fold),
    "fold_dequantize": _on("DEQUANTIZE", rules.fold_dequantize),
    "fold_dwconv": _on("DEPTHWISE_CONV_2D", rules.fold),
    "fold_fully_connected": _on(FC, rules.fold),
    "fold_gather": _on("GATHER", rules.fold),
    "fold_mul": _on("MUL", rules.fold),
    "fold_reshape": _on("RESHAPE", rules.fold),
    "fold_shape": _on("SHAPE", cleanup.fold_shape),
    "fold_squeeze": _on("SQUEEZE", rules.fold),
    "convert_nchw_to_nhwc": _cancel_transposes,
    "common_subexpression_elimination": cleanup.share_subexpressions,
    "substitute_expand_dims_to_reshape": _on("EXPAND_DIMS", layout.as_reshape),
    "substitute_pack_to_reshape": _on("PACK", cleanup.drop_idle_operator),
    "substitute_squeeze_to_reshape": _on("SQUEEZE", layout.as_reshape),
    "substitute_strided_slice_to_reshape": _on(
        "STRIDED_SLICE", when(_changes_shape, cleanup.drop_idle_operator)
    ),
    "substitute_transpose_to_reshape": _on("TRANSPOSE", layout.as_reshape),
    "remove_redundant_reshape": _on("RESHAPE", layout.merge_reshapes),
    "remove_redundant_transpose": _on("TRANSPOSE", chains.merge_transposes),
    "remove_unnecessary_add": _on("ADD", cleanup.drop_neutral_arithmetic),
    "remove_unnecessary_mul": _on("MUL", cleanup.drop_neutral_arithmetic),
    "remove_unnecessary_div": _on("DIV", cleanup.drop_neutral_arithmetic),
    "remove_unnecessary_cast": _on("CAST", cleanup.drop_idle_operator),
    "remove_unnecessary_reshape": _on("RESHAPE", layout.drop_idle_reshape),
    "remove_unnecessary_slice": _on("SLICE", cleanup.drop_idle_operator),
    "remove_unnecessary_strided_slice": _on(
        "STRIDED_SLICE", when(_keeps_shape, cleanup.drop_idle_operator)
    ),
    "remove_unnecessary_split": _on("SPLIT", cleanup.drop_idle_operator),
    "remove_unnecessary_transpose": _on("TRANSPOSE", layout.collapse_transpose_reshape_transpose),
    "fuse_gelu": _on(["MUL", "DIV"], patterns.gelu),
    "fuse_prelu": _on(["ADD", "SUB"], patterns.prelu),
    "fuse_instnorm": sweeping(
        (["MUL", "DIV", "ADD"], patterns.instance_norm),
        (["MUL", "ADD"], patterns.instance_norm_scale_or_shift),
    ),
    "fuse_rmsnorm": _on(["MUL", "DIV"], patterns.rms_norm),
    "fuse_mul_with_rmsnorm": _on("MUL", patterns.rms_norm_scale),
    "fuse_rope": _on("ADD", patterns.any_rope),
    "fuse_rsqrt": _on("DIV", patterns.rsqrt),
    "replace_with_fc_gelu_fc": _on(FC, rules.recover_gelu),
    "transform_min_max_to_relu6": _relu6_from_minimum_and("MAXIMUM"),
    "transform_min_relu_to_relu6": _relu6_from_minimum_and("RELU"),
    "transform_sqrt_div_to_rsqrt_mul": _on(
        "DIV", when(lambda e, node: e.varies(node.operands[0]), patterns.divide_by_sqrt)
    ),
    "fuse_mean_with_mean": _on("MEAN", patterns.mean_of_mean),
    "fuse_transpose_with_mean": _on("MEAN", layout.mean_before_transpose),
    "fuse_slice_with_tconv": _on("SLICE", rules.slice_transposed_convolution),
    "replace_sub_with_add": _on("SUB", rules.add_negated),
    "fuse_batchnorm_with_conv": _into("CONV_2D", "MUL", "ADD"),
    "fuse_batchnorm_with_dwconv": _into("DEPTHWISE_CONV_2D", "MUL", "ADD"),
    "fuse_batchnorm_with_tconv": _into("TRANSPOSE_CONV", "MUL", "ADD"),
    "fuse_add_with_conv": _into("CONV_2D", "ADD"),
    "fuse_add_with_fully_connected": _into(FC, "ADD"),
    "fuse_add_with_tconv": _into("TRANSPOSE_CONV", "ADD"),
    "fuse_mul_with_conv": _into("CONV_2D", "MUL"),
    "fuse_mul_with_fullyconnected": _into(FC, "MUL"),
    "fuse_add_to_fullyconnected_bias": _on(FC, rules.absorb_shift_before),
    "fuse_mul_to_fullyconnected_weights": _on(FC, rules.absorb_scale_before),
    "fuse_horizontal_fc_layers": _on("ADD", rules.merge_summed_layers),
    "fuse_mul_with_div": _on("DIV", rules.merge_scale_into_division),
    "fuse_activation_function": _on(FUSABLE_ACTIVATIONS, fusion.fuse_activation),
    "substitute_padv2_to_pad": sweeping(
        (["PADV2"], pads.zero_fill_to_pad), (["MAX_POOL_2D"], pads.zero_pad_before_max_pool)
    ),
    "substitute_splitv_to_split": _on("SPLIT_V", layout.split_evenly),
    "replace_non_const_fc_with_batch_matmul": _on(FC, rules.as_batch_matmul),
    "forward_reshape_to_unaryop": sweeping(
        (["ABS", "NEG", "LOGISTIC", "MUL", "DIV"], layout.forward_reshape),
        (["MEAN"], layout.forward_reshape_past_mean),
    ),
    "forward_transpose_op": _on(
        ["ABS", "LOGISTIC", "RELU6", "ADD", "MUL"], layout.forward_transpose
    ),
}

# These would hide what the others look for, so they run once those are done.
LAST_REWRITES: dict[str, Rewrite] = {
    "replace_cw_mul_add_with_depthwise_conv": _on("ADD", rules.scale_and_shift_as_depthwise),
    "decompose_hardswish": _on("HARD_SWISH", rules.decompose_hard_swish),
    "decompose_softmax": _on("SOFTMAX", rules.decompose_softmax),
    "expand_broadcast_const": _on(["ADD", "MUL", "DIV"], rules.expand_broadcast_constant),
    "remove_duplicate_const": cleanup.merge_constants,
}

# Switches that the tool acts on itself.
SETTINGS = {
    "nchw_to_nhwc_input_shape": "with --convert_nchw_to_nhwc: inputs of four axes become NHWC",
    "nchw_to_nhwc_output_shape": "with --convert_nchw_to_nhwc: outputs of four axes become NHWC",
    "dynamic_batch_to_single_batch": "an input's unknown first size becomes 1",
    "mute_warnings": "print no warnings",
    "disable_validation": "only warn if the result differs from the original",
}

_CHANGES_RESULTS = "it can change the model's results"
_NO_SPARSE_FORM = "Circlet does not write sparse tensors"
REFUSED = {
    "make_batchnorm_gamma_positive": _CHANGES_RESULTS,
    "remove_fakequant": _CHANGES_RESULTS,
    "remove_gather_guard": _CHANGES_RESULTS,
    "remove_qdq_for_mpo": _CHANGES_RESULTS,
    "remove_quantdequant": _CHANGES_RESULTS,
    "remove_redundant_quantize": _CHANGES_RESULTS,
    "fuse_bcq": "Circlet has no binary-coded quantization",
    "fuse_preactivation_batchnorm": "Circlet folds a BatchNorm only into the layer before it",
    "unroll_unidirseqlstm": "Circlet keeps recurrent operators whole",
    "shuffle_weight_to_16x1float32": "Circlet does not write shuffled weights",
    "generate_profile_data": "Circlet does not record where each operator came from",
    "exp_disable_sep_transposeconv_actfunc": (
        "Circlet has no pass that splits off a transposed convolution's activation; leave it out"
    ),
    "sparsify_tensor": _NO_SPARSE_FORM,
    "sparsify_block_map": _NO_SPARSE_FORM,
    "sparsify_block_size": _NO_SPARSE_FORM,
    "sparsify_format": _NO_SPARSE_FORM,
    "sparsify_traversal_order": _NO_SPARSE_FORM,
}


def _passes(rewrites: Mapping[str, Rewrite], flags: Collection[str]) -> list[Pass]:
    return [Pass(flag, "", run) for flag, run in rewrites.items() if flag in flags]


def _resolved(model: Model, flags: Collection[str]) -> Model:
    graph = opaque.resolve(model.graph, [how for flag, how in RESOLVERS.items() if flag in flags])
    return model if graph is model.graph else with_graph(model, graph)


def apply_flags(model: Model, flags: Collection[str], format_name: str) -> Model:
    """The order of the flags makes no difference, as in ONE."""
    passes = [DEAD_CODE, *_passes(REWRITES, flags)]
    nhwc = ("nchw_to_nhwc_input_shape" in flags, "nchw_to_nhwc_output_shape" in flags)
    model = rewrite(
        _resolved(model, flags), passes, *nhwc, format_name=format_name, allowed=COMPOSITES
    )
    # Folding may give an opaque operator the constant inputs that it needs.
    while (resolved := _resolved(model, flags)) is not model:
        model = rewrite(resolved, passes, format_name=format_name, allowed=COMPOSITES)
    if last := _passes(LAST_REWRITES, flags):
        model = rewrite(model, last, format_name=format_name, allowed=COMPOSITES)
    return model
