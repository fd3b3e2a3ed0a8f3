"""General facts about operators: which commute, which only reshape, which ignore layout."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch

from rewrite.compat.operators import OWN_NAMESPACES, OpOverload, schema_of, short_name
from rewrite.ops.schemas import name_of, parameters


def _aten(names: str) -> frozenset[str]:
    return frozenset(f"aten.{name}" for name in names.split())


# The two arguments of an operator that may change places.
_COMMUTES: dict[str, tuple[str, str]] = {
    **dict.fromkeys(
        _aten(
            "add mul maximum minimum eq ne logical_and logical_or logical_xor "
            "bitwise_and bitwise_or bitwise_xor"
        ),
        ("self", "other"),
    ),
    "aten.transpose": ("dim0", "dim1"),
}

# The order of the axes in `dim` means nothing to these. To a matrix norm or an FFT it does.
UNORDERED_AXES = _aten(
    "sum nansum mean nanmean amax amin var std var_mean std_mean logsumexp any all count_nonzero "
    "norm linalg_vector_norm squeeze"
)

CASTS = _aten("to _to_copy type_as") | {"prims.convert_element_type"}
# Autocast runs these in half precision.
LOWERED = {"rewrite.linear", "rewrite.conv"} | _aten(
    "linear matmul mm bmm addmm baddbmm einsum convolution conv1d conv2d conv3d "
    "conv_transpose1d conv_transpose2d conv_transpose3d"
)
EXPANDS = _aten("expand expand_as broadcast_to")
PERMUTES = _aten("permute transpose t mT numpy_T")
DROPOUTS = _aten("dropout feature_dropout alpha_dropout feature_alpha_dropout")
RESHAPES = _aten(
    "view view_as reshape reshape_as _unsafe_view flatten unflatten squeeze unsqueeze "
    "clone contiguous alias"
)

# Whether these give a view or a copy is left open, so a program must not rely on either.
MAY_COPY = _aten("reshape reshape_as flatten")
# A rule that writes one of these means any way to get that shape.
PLAIN_RESHAPES = _aten("reshape view _unsafe_view")
# These fail on strides that `reshape` can serve with a copy.
STRICT_VIEWS = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
# PyTorch lets a number stand for either tensor of these.
TAKES_NUMBERS = _aten("add sub mul div")

ROOTS = _aten("sqrt rsqrt")
# A reader would ask why one of these is still there.
LANDMARKS = ROOTS | _aten(
    "softmax _safe_softmax layer_norm native_layer_norm rms_norm group_norm batch_norm "
    "native_batch_norm _native_batch_norm_legit_no_training"
)

SPLITS = _aten("split split_with_sizes chunk unbind")
SLICES = _aten("slice")
# These treat all the axes of `input` alike, but for axis 1.
PER_CHANNEL = _aten("batch_norm")
LAYERS = _aten("linear conv1d conv2d conv3d convolution")
MATRIX_PRODUCTS = _aten("matmul bmm mm einsum")
# These work along the axes in `dim`, and treat all the others alike.
ALONG_AXES = _aten(
    "softmax _safe_softmax log_softmax sum mean amax amin var std any all logsumexp "
    "linalg_vector_norm"
)
PRODUCTS = _aten("matmul bmm baddbmm linear scaled_dot_product_attention")

_OF_ONE_DTYPE = (LAYERS | MATRIX_PRODUCTS | PRODUCTS) - _aten(
    "scaled_dot_product_attention"
) | _aten("addmm addbmm mv conv_transpose1d conv_transpose2d conv_transpose3d")

SELECTIONS = SLICES | _aten("narrow select index_select gather take_along_dim index")
BILINEAR = MATRIX_PRODUCTS | _aten("mul")
WEIGHTED = _aten("linear addmm mm matmul") | {"rewrite.linear", "rewrite.quantized_linear"}
ROW_NORMS = _aten("layer_norm native_layer_norm rms_norm") | {
    f"rewrite.{add}{kind}_norm" for add in ("", "add_") for kind in ("rms", "layer")
}
# But for an overflow, these give finite results for finite operands.
KEEPS_FINITE = (
    (RESHAPES | CASTS | EXPANDS | PERMUTES | SPLITS | SLICES | BILINEAR | WEIGHTED)
    | _aten("select narrow cat add sub rsub neg abs square sum mean where masked_fill clamp detach")
    | _aten("relu relu6 leaky_relu gelu silu mish tanh sigmoid hardtanh hardswish hardsigmoid")
    | _aten("elu selu softplus erf sin cos maximum minimum clamp_min clamp_max amax amin")
    | _aten("softmax log_softmax linalg_vector_norm")
    | {"rewrite.gelu", "rewrite.rotary", "rewrite.no_gradient", "rewrite.autocast"}
)

# Each of these is a reshape for some arguments.
MAYBE_RESHAPES = RESHAPES | CASTS | EXPANDS | PERMUTES | DROPOUTS | SLICES

# Operators here do what their schemas and the tables of this module say, and no more.
DOCUMENTED_NAMESPACES = OWN_NAMESPACES

# These may return their input, or a view of it, although their schemas do not say so.
UNDECLARED_VIEWS = DROPOUTS | _aten(
    "type_as _unsafe_view einsum sum_to_size atleast_1d atleast_2d atleast_3d broadcast_tensors "
    "meshgrid cartesian_prod unsafe_split unsafe_chunk unsafe_split_with_sizes conj_physical "
    "to_dense dequantize lift data"
)

# These are views only when their list holds a single tensor.
VIEWS_IF_ONE_OPERAND = _aten("einsum cartesian_prod")

# The size of their result depends on the data, and is at most the number of elements.
PICKS_ELEMENTS = _aten("nonzero nonzero_numpy where argwhere masked_select index _unique2")
ASSERTS = _aten(
    "_assert_async _assert_scalar _assert_tensor_metadata _linalg_check_errors "
    "sym_constrain_range sym_constrain_range_for_size"
)
# These read only the shape, dtype or device of a tensor.
METADATA_READS = _aten("sym_size sym_numel _assert_tensor_metadata")

# These read only the shape or dtype of `other`. With each goes the call that does without it.
READS_METADATA_OF_OTHER: dict[object, OpOverload] = {
    torch.ops.aten.expand_as.default: torch.ops.aten.expand.default,
    torch.ops.aten.view_as.default: torch.ops.aten.view.default,
    torch.ops.aten.reshape_as.default: torch.ops.aten.reshape.default,
    torch.ops.aten.type_as.default: torch.ops.aten.to.dtype,
}

# The result depends on the first argument's shape and dtype, not on its values.
IGNORES_VALUES = _aten(
    "zeros_like ones_like full_like empty_like rand_like randn_like new_zeros new_ones "
    "new_full new_empty"
)

# These take a slower kernel unless the last axis of each argument is dense.
SLOW_WITHOUT_ROWS = _aten("scaled_dot_product_attention")

_LAYOUT_BLIND = MAYBE_RESHAPES | _aten(
    "select slice narrow split split_with_sizes chunk unbind cat stack sum mean amax amin "
    "matmul mm bmm addmm linear softmax _softmax layer_norm native_layer_norm "
    "max_pool2d max_pool2d_with_indices avg_pool2d adaptive_avg_pool2d _adaptive_avg_pool2d "
    "hardtanh hardswish hardsigmoid relu6 constant_pad_nd scaled_dot_product_attention "
    "linalg_vector_norm"
)
# PyTorch does not tag these.
_ELEMENTWISE = CASTS | _aten("detach masked_fill where hardswish hardsigmoid hardtanh relu6")


def commuting_arguments(name: str, alpha: object = 1) -> tuple[str, str] | None:
    """The two arguments of a call that may change places. `alpha` scales only one of them."""
    return _COMMUTES.get(name) if alpha == 1 else None


def argument_orders(name: str, args: dict[str, Any]) -> list[dict[str, Any]]:
    """A call's arguments as they are, and then with the commuting ones exchanged."""
    if pair := commuting_arguments(name, args.get("alpha", 1)):
        a, b = pair
        return [args, {**args, a: args[b], b: args[a]}]
    return [args]


@cache
def viewed_arguments(op: OpOverload) -> tuple[str, ...]:
    """The arguments whose storage the result of `op` may share."""
    if name_of(op) in UNDECLARED_VIEWS:
        tensors = [p.name for p in parameters(op) if "Tensor" in p.type]
        return tuple(tensors[:1])
    if not any(result.alias_info for result in schema_of(op).returns):
        return ()
    return tuple(argument.name for argument in schema_of(op).arguments if argument.alias_info)


@cache
def is_repeatable(op: OpOverload) -> bool:
    """Whether the values of the arguments settle the result, so that it may be computed once."""
    return is_fused(op) or (op.namespace in ("aten", "prims") and not reads_memory(op))


def reads_memory(op: OpOverload) -> bool:
    return "empty" in short_name(op) or addresses_storage(op)


def addresses_storage(op: OpOverload) -> bool:
    """Whether `op` sees where its first argument lies in its storage, or what lies around it."""
    return short_name(op).startswith(("as_strided", "sym_st", "_reshape_alias"))


def is_idle_dropout(name: str, args: dict[str, Any]) -> bool:
    return name in DROPOUTS and (args["train"] is False or args["p"] == 0)


def ignores_layout(op: OpOverload, args: dict[str, Any]) -> bool:
    """Whether a call computes the same from any strides, with strides that fakes predict."""
    if name_of(op) == "aten.pad":
        return args["mode"] == "constant"
    if op.namespace == "rewrite":
        return True
    return name_of(op) in _LAYOUT_BLIND or (op.namespace == "aten" and is_pointwise(op))


_OUR_POINTWISE = frozenset(
    {"no_gradient", "_no_gradient_copy", "_refuse_gradient", "autocast", "gelu"}
)


def is_fused(op: object) -> bool:
    """Whether `op` is a fused operator. The strides of its result never follow its arguments'."""
    return (
        isinstance(op, OpOverload)
        and op.namespace == "rewrite"
        and short_name(op) not in _OUR_POINTWISE
    )


def needs_one_dtype(op: Any) -> bool:
    """Whether a real call refuses floating-point operands that differ. A fake one may not."""
    return isinstance(op, OpOverload) and name_of(op) in _OF_ONE_DTYPE


def is_pointwise(op: OpOverload) -> bool:
    return torch.Tag.pointwise in op.tags


@cache
def is_elementwise(op: OpOverload) -> bool:
    """Whether each element of the result comes from the same place in each broadcast operand."""
    is_known = is_pointwise(op) or name_of(op) in _ELEMENTWISE
    writes = any(p.written for p in parameters(op))
    gives_one = [str(result.type) for result in schema_of(op).returns] == ["Tensor"]
    return is_known and is_repeatable(op) and not writes and gives_one
