"""From Dynamo's graph to a functional ATen graph that is the same on every device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._pytree import tree_leaves

from ..cpython import compiler_work
from ..ir.errors import CompileError
from .aliasing import strides_outside_a_written_view, with_interleaved_inputs_apart, with_same_overlaps
from .constants import inline_scalar_constants
from .limits import check_limits
from .one_pass import as_traced_call, trace_in_one_pass
from .returned_views import with_views_in_place

_ATTENTIONS = scaled_dot_product_attention, torch.ops.aten.scaled_dot_product_attention.default  # as exported
UNTRACEABLE_STRIDES = "calls `as_strided` on a part of a tensor that it also writes to, which PyTorch cannot trace"

AtenGraph = fx.GraphModule
Boxed = Callable[[list[Any]], Sequence[Any]]


def needs_gradients(module: fx.GraphModule) -> bool:
    computed = (node for node in module.graph.nodes if node.op.startswith("call_"))
    values = tree_leaves([node.meta.get("example_value") for node in computed])
    return any(isinstance(value, Tensor) and value.grad_fn is not None for value in values)


def _refusing(message: str) -> Callable[..., Any]:
    """Stands for a graph that cannot be compiled. An error raised while Dynamo compiles would be wrapped in its own."""

    def call(*_: Any) -> Any:
        raise CompileError(message)

    return call


@compiler_work
def capture(module: fx.GraphModule, inputs: Sequence[Any], compiler: Callable[[AtenGraph], Boxed]) -> Any:
    """Trace to ATen with no decompositions, so that every op keeps the name that the user knows it by."""
    try:
        check_limits(module)
    except CompileError as error:
        return _refusing(str(error))
    if strides_outside_a_written_view(module):
        return _refusing(f"This graph {UNTRACEABLE_STRIDES}. Call `as_strided` on the whole tensor.")
    for node in [node for node in module.graph.nodes if node.op == "call_function" and node.target in _ATTENTIONS]:
        example = node.meta["example_value"]
        node.target = _whole_attention
        node.kwargs = {**node.kwargs, "dtype": example.dtype, "order": example.dim_order()}
    module.recompile()

    if needs_gradients(module) or (aten := trace_in_one_pass(module, inputs)) is None:
        return _through_aot_autograd(module, inputs, compiler)
    inline_scalar_constants(aten)
    return as_traced_call(aten, compiler(aten))


def _through_aot_autograd(module: fx.GraphModule, inputs: Sequence[Any], compiler: Callable[[AtenGraph], Boxed]) -> Any:
    merged = False

    def compile_aten(aten: fx.GraphModule, aten_inputs: Sequence[Any]) -> Boxed:
        nonlocal merged
        inline_scalar_constants(aten)
        compiled, merged = compiler(aten), len(aten_inputs) != len(inputs)

        def call(args: list[Any]) -> Sequence[Any]:
            return compiled(args)

        call._boxed_call = True  # type: ignore[attr-defined]
        return call

    examples = with_interleaved_inputs_apart(module, inputs)
    traced = aot_autograd(fw_compiler=compile_aten, keep_inference_input_mutations=True)(module, examples)
    return with_views_in_place(with_same_overlaps(traced, inputs) if merged else traced, module)


def _whole_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    dtype: torch.dtype,
    order: Sequence[int],
) -> Tensor:
    if dropout_p:
        return scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)  # autocast does not know our op
    autocasts = not query.is_meta and torch.is_autocast_enabled(query.device.type)
    if autocasts and attn_mask is not None and attn_mask.is_floating_point():
        attn_mask = attn_mask.to(dtype)
    return ATTENTION(query, key, value, attn_mask, is_causal, scale, enable_gqa, order)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    order: Sequence[int],
) -> Tensor:
    """PyTorch's op under a name that no device decomposes. The result's axes lie in memory in eager's `order`."""
    result = scaled_dot_product_attention(query, key, value, mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa)
    if result.permute(tuple(order)).is_contiguous():
        return result
    return torch.empty_permuted(result.shape, tuple(order), dtype=result.dtype, device=result.device).copy_(result)


_attention_op = torch.library.custom_op("vdcores::scaled_dot_product_attention", attention, mutates_args=())
ATTENTION = torch.ops.vdcores.scaled_dot_product_attention.default


@_attention_op.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
    *_, enable_gqa, order = options
    others = [(*tensor.shape[:-3], 1) if enable_gqa else tensor.shape[:-2] for tensor in (key, value)]
    shape = (*torch.broadcast_shapes(query.shape[:-2], *others), query.shape[-2], value.shape[-1])
    return torch.empty_permuted(shape, order, dtype=query.dtype, device=query.device)
