"""Our kernel for a short chunk with a past. Without a GPU, its CUDA runs on the CPU."""

import emulator
import pytest
import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention

from vdc_compiler.cli.gate import judge
from vdc_compiler.decoding import turn_attention
from vdc_compiler.decoding.hf.cache import OneSpan
from vdc_compiler.decoding.pages import KvFormat, Places, Span, Stored, reserve
from vdc_compiler.decoding.turn_attention import PAST_FIELDS, Turn
from vdc_compiler.ir.target import TARGETS
from vdc_compiler.runtime.nvrtc import compile_cuda
from vdc_compiler.runtime.standalone import Standalone

ON_A_GPU = [
    (32, 4096, (32, 8), 128, None, torch.bfloat16),
    (512, 700, (8, 1), 256, 300, torch.float16),
    (16, 1, (2, 2), 16, None, torch.float16),
    (144, 333, (28, 4), 80, 2, torch.bfloat16),
]
ANYWHERE = [(24, 140, (6, 2), 48, window, torch.bfloat16) for window in (None, 20)]


def in_pages(keys, values, tokens):
    """The row's pages alternate with another's, and all but its live keys are NaN."""
    pages = reserve([KvFormat.of(keys, values)], 2, tokens.stop, tokens.stop, keys.device)
    for length in range(tokens.stop + 1):
        pages.extend(0, length), pages.extend(1, length)
    places = Places(pages, [Span(1, tokens)])
    for tensor in pages.tensors_of[0]:
        tensor.fill_(torch.nan)
    places.write(0, keys[:, tokens.start :], values[:, tokens.start :])
    return places.stored(0)


def in_a_callers_cache(keys, values, tokens):
    cache = transformers.DynamicCache([(keys[None], values[None])])
    return OneSpan(cache.layers, tokens.stop, [Span(0, tokens)]).stored(0)


@pytest.mark.parametrize("store", [in_pages, in_a_callers_cache])
@pytest.mark.parametrize(
    ("place", "tokens", "past", "heads", "size", "window", "dtype"),
    [("cpu", *case) for case in ANYWHERE]
    + [pytest.param("cuda", *case, marks=pytest.mark.gpu) for case in ANYWHERE + ON_A_GPU],
)
def test_a_turn_passes_the_gate(store, place, tokens, past, heads, size, window, dtype, monkeypatch):
    def attention(*inputs):
        mask = torch.ones(tokens, past + tokens, dtype=torch.bool, device=place).tril(past)
        mask = mask.triu(past - window + 1) if window else mask
        return scaled_dot_product_attention(*(x[None] for x in inputs), mask, enable_gqa=True)[0].transpose(0, 1)

    if place == "cpu":
        monkeypatch.setattr(Standalone, "launch", emulator.launch_standalone)
        monkeypatch.setattr(turn_attention, "_BLOCKS", 12 if window else 4)
    query = 2 * torch.randn(heads[0], tokens, size, device=place, dtype=dtype)
    keys, values = torch.randn(2, heads[1], past + tokens, size, device=place, dtype=dtype)
    stored = store(keys[:, :past], values[:, :past], range(max(past - window + 1, 0) if window else 0, past))
    turn = Turn([None, stored], torch.empty(2, PAST_FIELDS, dtype=torch.int64, device=place))
    new = [x[:, -tokens:].transpose(0, 1) for x in (query, keys, values)]
    assert turn.takes(1, *new[1:]) and not turn.takes(0, *new[1:])
    turn.attend(new, 1, None, window, out := query.new_empty(new[0].shape))
    verdict = judge(out, attention(query, keys, values), attention(query.double(), keys.double(), values.double()))
    assert verdict.passed, verdict


def test_a_past_that_the_kernel_would_misread_is_left_to_the_library():
    rows, odd = (torch.zeros(1, 2, 9, size, dtype=torch.float16) for size in (32, 40))
    shifted = torch.zeros(rows.numel() + 1, dtype=rows.dtype)[1:].view_as(rows)
    by_token = rows.view(1, 9, 2, 32).transpose(1, 2)
    pairs = (
        (rows, odd),
        (rows, rows.bfloat16()),
        *((x, x) for x in (odd, shifted, by_token, rows.float(), rows.to("meta"))),
    )
    pasts = [*(Stored(*pair, range(9)) for pair in pairs), Stored(rows, rows, range(10)), Stored(rows, rows, range(9))]
    turn = Turn(pasts, torch.empty(len(pasts), PAST_FIELDS, dtype=torch.int64))
    new = by_token[0, 0].unsqueeze(1).expand(9, 2, 32)
    assert [turn.takes(layer, new, new) for layer in range(len(pasts))] == [False] * (len(pasts) - 1) + [True]
    assert not turn.takes(len(pasts) - 1, new[:, :1], new[:, :1])


def test_the_largest_head_fits_every_gpu():
    kernel, _ = turn_attention.kernels(256, torch.float16)
    assert " 0 bytes spill stores" in compile_cuda(kernel.cuda, 80).log.partition("for attend_split")[2].splitlines()[1]
    assert all(kernel.smem_bytes <= target.smem_bytes for name, target in TARGETS.items() if name != "tiny")
