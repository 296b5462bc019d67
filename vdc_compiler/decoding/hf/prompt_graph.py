"""A model's forward over a packed chunk of prompts, as one graph for any length.

The model is given a mask that stands for "causal, in each request", and a cache that only collects the new rows. Each
call of attention that gets both unchanged is then replaced with `prompt_attention`.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.functional import scaled_dot_product_attention
from transformers import Cache, cache_utils

from ..prompt_attention import PROMPT_ATTENTION
from .allow_list import NotServed, refuse_side_effects

_REPEATING_HEADS = (operator.getitem, "expand", "reshape", "contiguous")


class _Collector(cache_utils.StaticLayer):
    keys: Tensor | None
    values: Tensor | None

    def __init__(self, number: int) -> None:
        self.number, self.keys, self.values, self.is_initialized = number, None, None, False

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.keys, self.values = keys[0], values[0]
        return _new_rows(keys, self.number), _new_rows(values, self.number)

    def get_seq_length(self) -> int:
        """The requests of a chunk have no one length, so a model that asks for it cannot be served."""
        torch._dynamo.graph_break("the model asks for its cache's length")
        return 0


@torch.compiler.allow_in_graph
def _new_rows(rows: Tensor, layer: int) -> Tensor:
    """Marks them in Dynamo's graph."""
    return rows


def forward(
    model: Any, inputs: dict[str, Any], cache_name: str, layers: int, packed: Tensor, last: Tensor, causal: Any
) -> tuple[Tensor, list[Any]]:
    """The logits after the tokens at `last`, and each layer's keys and values as `[head, token, :]`.

    `packed` has the tokens and their positions.
    """
    collectors = [_Collector(number) for number in range(layers)]
    changing = {"input_ids": packed[:1], "position_ids": packed[1:], "attention_mask": causal, "logits_to_keep": last}
    logits = model(**{**inputs, **changing, cache_name: Cache(layers=collectors)}, return_dict=True).logits
    return logits[0], [(layer.keys, layer.values) for layer in collectors]


def with_prompt_attention(module: fx.GraphModule) -> None:
    """Changes Dynamo's graph of `forward`, or raises `NotServed`."""
    refuse_side_effects(module)
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=scaled_dot_product_attention):
        query, *rows = node.args[:3]
        keys, values, mask = map(_behind_views, (*rows, node.kwargs.get("attn_mask")))
        is_marked = keys.target is values.target is _new_rows and keys.args[1] == values.args[1]
        if not (is_marked and mask.op == "placeholder" and mask.meta["example_value"].dtype == torch.bool):
            raise NotServed("attention over other keys than the cache's, or under a mask of the model's own")
        node.target, node.kwargs = _attention, {"scale": node.kwargs.get("scale"), "dtype": _dtype(node)}
        node.args = query, keys.args[0], values.args[0], keys.args[1]
    graph.eliminate_dead_code(lambda node: node.target not in (*_REPEATING_HEADS, _new_rows))
    if graph.find_nodes(op="call_function", target=_new_rows):
        raise NotServed("attention that is not `scaled_dot_product_attention`")
    module.recompile()


def _dtype(node: fx.Node) -> torch.dtype:
    return node.meta["example_value"].dtype


def _behind_views(node: Any) -> Any:
    if not isinstance(node, fx.Node):
        raise NotServed("attention without the mask that the model was given")
    while node.target in _REPEATING_HEADS:
        node = node.args[0]
    return node


def _attention(query: Tensor, keys: Tensor, values: Tensor, layer: int, scale: Any, dtype: torch.dtype) -> Tensor:
    by_token: Sequence[Tensor] = [x[0].transpose(0, 1).to(dtype).contiguous() for x in (query, keys, values)]
    return PROMPT_ATTENTION(*by_token, layer, scale).transpose(0, 1)[None]
