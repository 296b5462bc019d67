"""A model's decode step: its forward for the next few tokens of each row of a `PagedCache`.

    step = Step(model, inputs, pages, lengths)  # again whenever a row has joined, left or taken tokens back
    step.tokens.copy_(tokens)
    step.make_room()
    logits = compiled_forward(*step.arguments)  # [row, token, vocabulary]; the next call goes on from there

The rows, the pool's pages and the table's width are sizes that vary, so one trace serves a single row, and one any
larger number. The model may be a decoder, an encoder-decoder, a multimodal model (its text step) or a PEFT model.
"""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import getitem, is_
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves
from transformers import Cache, EncoderDecoderCache
from transformers.cache_utils import LinearAttentionLayer

from ...ir.errors import CompileError
from ...ir.target import MAX_STEP_TOKENS
from ..compiled import equate_shapes, mark_varying
from ..pages import PAGE_TOKENS, PagedCache
from ..states import MAX_RECURRENT_TOKENS
from .allow_list import is_library_code
from .cache import PagedLayer, beside_cross_attention, row_tensors, self_attention_cache, without_rows
from .inputs import POSITIONS, cache_name, decoder_input
from .masks import RowMasks
from .mixers import mixer_of
from .recurrent import RingLayer, Rings, layers_with_states
from .traceable import traceable


@dataclass
class Rows:
    """The state of a step's rows, on the device."""

    tokens: Tensor  # [row, token]
    lengths: Tensor  # [row]: a step adds its tokens, so subtracting those takes it back
    shifts: dict[str, Tensor]  # of each of the model's inputs of positions, from `lengths`
    padding: Tensor | None  # [row, page, token]: false for the padding of a prompt
    tables: list[Tensor]  # of each pool
    layers: list[Any]  # the keys, the values and their pool's number; or `Rings`; or a layer that stores nothing
    masks: RowMasks | None  # without them, all rows are at the first one's position
    cache_name: str
    versions: int  # of each recurrent state


def forward(model: Any, inputs: dict[str, Any], rows: Rows) -> Tensor:
    lengths, count = rows.lengths, rows.tokens.shape[1]
    equate_shapes([rows.tokens, lengths, *rows.tables], axes=1)
    equate_shapes([*rows.tables, *([] if rows.padding is None else [rows.padding])], axes=2)

    at = lengths[:, None] + torch.arange(count, device=lengths.device)
    places = [(at, table.gather(1, at // PAGE_TOKENS), at % PAGE_TOKENS) for table in rows.tables]
    length, numbers = lengths[0], torch.arange(lengths.shape[0], device=lengths.device)
    versions = (lengths[:, None] + torch.arange(count + 1, device=lengths.device)) % rows.versions

    def shown(layer: Any) -> Any:
        if type(layer) is tuple:
            return PagedLayer(layer[0], layer[1], rows.tables[layer[2]], places[layer[2]], length)
        if type(layer) is Rings:
            equate_shapes([lengths, *layer.tensors], axes=1)
            return RingLayer(layer, numbers, versions, length)
        return layer

    layers = [shown(layer) for layer in rows.layers]

    changing: dict[str, Any] = {name: (at if shift.dim() > 1 else at[0]) + shift for name, shift in rows.shifts.items()}
    changing[decoder_input(model, "input_ids")] = rows.tokens
    changing[rows.cache_name] = beside_cross_attention(Cache(layers=layers), inputs.get(rows.cache_name))
    if rows.padding is not None:
        mask = rows.padding.flatten(1)
        mask = rows.masks(layers, lengths, rows.tokens, mask) if rows.masks is not None else mask
        changing[decoder_input(model, "attention_mask")] = mask

    logits = model(**{**inputs, **changing}, return_dict=True).logits
    for layer in layers:
        if type(layer) is RingLayer:
            layer.write()
    lengths.add_(count)
    # A view of the launch's output would be made by the host, which would double its work for each step.
    return (logits[:, -count:] if logits.shape[1] > count else logits).contiguous()


def depends_on_first_rows_length(trace: fx.GraphModule) -> bool:
    """Whether the logits in Dynamo's graph of `forward` give several rows the one length that a `Cache` tells."""
    reached = set(found := list(trace.graph.find_nodes(op="output")))
    for node in found:
        found += (inputs := [each for each in node.all_input_nodes if each not in reached])
        reached.update(inputs)
    firsts = (node.args[0] for node in found if node.target is getitem and node.args[1] == 0)
    lengths = (
        x for x in firsts if isinstance(x, fx.Node) and x.op == "placeholder" and x.name.endswith("rows_lengths")
    )
    return any(x.meta["example_value"].shape[0] > 1 for x in lengths)


def layers_of(pages: PagedCache, theirs: Sequence[Any]) -> list[Any]:
    """`Rows.layers`. `theirs` are those of a cache that the model has filled."""

    def shown(number: int) -> Any:
        if pool := pages.pool_of.get(number):
            return *(mark_varying(x, 0) for x in pages.tensors_of[number]), pages.pools.index(pool)
        layer = without_rows(theirs, number)
        return Rings.of(pages.states, layer, number) if type(layer) is LinearAttentionLayer else layer

    return list(map(shown, range(len(pages.formats))))


class Step:
    def __init__(
        self, model: Any, inputs: Mapping[str, Any], pages: PagedCache, lengths: Tensor, mask: Tensor | None = None
    ) -> None:
        """`inputs` are the model's for the rows' next tokens, and `mask` is zero for the padding before those.

        Every step reads its tokens from the tensor in `inputs`, and keeps the rows' lengths in `lengths`.
        """
        token_name, mask_name = decoder_input(model, "input_ids"), decoder_input(model, "attention_mask")
        self.tokens = inputs[token_name]
        count, recurrent = self.tokens.shape[1], layers_with_states(pages.states)
        if count > (most := MAX_RECURRENT_TOKENS if recurrent else MAX_STEP_TOKENS):
            raise CompileError(f"A step of this model takes at most {most} tokens a row, not {count}.")
        if count > 1 and recurrent and not recurrent <= set(map(mixer_of, model.modules())):
            raise CompileError(f"A step of {type(model).__name__} takes one token a row: its mixers were not found.")
        pages.states.make_room(count, pages.lengths)
        self.lengths = lengths.copy_(torch.tensor(pages.lengths, device="cpu"), non_blocking=True)
        self._model, self._pages, self._mask = traceable(model, recurrent if count > 1 else ()), pages, mask

        takes_masks = RowMasks.serve(model) and is_library_code(model.forward)
        if not takes_masks and len(set(pages.lengths)) > 1:
            raise CompileError(f"{type(model).__name__} builds its masks for one position, so its rows cannot differ.")
        # A mask that `generate` leaves out, because nothing is padded, is passed all the same: that saves a trace.
        self._is_masked = mask_name in inputs or mask_name in inspect.signature(model.forward).parameters

        name = cache_name(inputs) or ""
        self._layers = self_attention_cache(inputs[name]).layers
        shifts = {key: self._shift(inputs[key]) for key in POSITIONS if key in inputs}
        masks = RowMasks(self._model) if takes_masks else None
        self._rows = Rows(self.tokens, self.lengths, shifts, None, [], [], masks, name, pages.states.versions)
        self._inputs = {key: value for key, value in inputs.items() if key not in (token_name, mask_name, *shifts)}
        if isinstance(inputs[name], EncoderDecoderCache):
            _mark_encoder_length(inputs)
        else:
            del self._inputs[name]
        self._mark_rows()

    @property
    def arguments(self) -> tuple[Any, dict[str, Any], Rows]:
        """Those of `forward`."""
        return self._model, self._inputs, self._rows

    def make_room(self) -> bool:
        """Call it before each step. It returns whether any of the arguments has moved."""
        pages, rows, count = self._pages, self._rows, self.tokens.shape[1]
        sizes = [pool.pages for pool in pages.pools]
        pages.advance(count)
        tables = [pool.on_device() for pool in pages.pools]
        if rows.layers and all(map(is_, rows.tables, tables)) and sizes == [pool.pages for pool in pages.pools]:
            return False

        rows.tables, rows.layers = tables, layers_of(pages, self._layers)
        if self._is_masked and tables:
            rows.padding = self.tokens.new_ones(*tables[0].shape, PAGE_TOKENS, dtype=torch.bool)
            if self._mask is not None:
                rows.padding.flatten(1)[:, : self._mask.shape[1]] = self._mask
        for tensor in (*tables, rows.padding):
            if tensor is not None:
                mark_varying(tensor, 0, 1)
        return True

    def _shift(self, positions: Tensor) -> Tensor:
        """`generate` makes one row of positions for a batch without a mask. Here each request has its own."""
        first = positions[..., :1]
        return first - self.lengths[0] if first.dim() == 1 else mark_varying(first - self.lengths[:, None], -2)

    def _mark_rows(self) -> None:
        cache = self._inputs.get(self._rows.cache_name)
        crossed = row_tensors(cache.cross_attention_cache.layers) if cache is not None else []
        for tensor in (self.tokens, self.lengths, *tree_leaves(self._inputs), *crossed):
            if isinstance(tensor, Tensor) and tensor.shape[:1] == self.lengths.shape:
                mark_varying(tensor, 0)


def _mark_encoder_length(inputs: Mapping[str, Any]) -> None:
    for encoded in tree_leaves([inputs.get("encoder_outputs"), inputs.get("attention_mask")]):
        if isinstance(encoded, Tensor):
            mark_varying(encoded, 1)
    for rows in row_tensors(inputs[cache_name(inputs) or ""].cross_attention_cache.layers):
        mark_varying(rows, 2)
