"""Weights in eight bits or four are loaded as they are stored."""

import pytest
import torch
from static_steps import Decoding
from support import LLAMA, assert_matches_eager, compiled, decoder, gpu_of, plan_of
from torch.nn import functional as F

from vdc_compiler import explain
from vdc_compiler.cli.gate import judge
from vdc_compiler.cli.models import in_int8
from vdc_compiler.ir.routines.mma import Mma
from vdc_compiler.ir.routines.widening_wgmma import WideningWgmma
from vdc_compiler.passes.tiling.matmul.select import TILINGS

FP8 = torch.float8_e4m3fn


def scaled_after(x, weight, scales):
    return F.linear(x, weight.to(x.dtype)) * scales[:, 0]


def scaled_before(x, weight, scales):
    groups = weight.to(scales.dtype).unflatten(1, (scales.shape[1], -1))
    return x @ (scales[..., None] * groups).flatten(1).to(x.dtype).T


def shifted(x, weight, scales):
    """As torchao writes it. Any integers will do for the zeros."""
    groups, zeros = (
        weight.unflatten(1, (scales.shape[1], -1)).to(x.dtype),
        weight[:, : scales.shape[1], None].to(x.dtype),
    )
    return F.linear(x, ((groups - zeros) * scales[..., None]).flatten(1).to(x.dtype))


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("function", "rows", "depth", "groups", "types"),
    [
        (scaled_after, 1, 4144, 1, (torch.bfloat16, torch.int8, torch.bfloat16)),
        (scaled_before, 3, 208, 1, (torch.bfloat16, FP8, torch.float32)),
        (shifted, 9, 4480, 35, (torch.float16, torch.int8, torch.float32)),
        (scaled_before, 2, 2400, 50, (torch.bfloat16, FP8, torch.bfloat16)),
    ],
)
def test_quantized_weights(device, function, rows, depth, groups, types):
    weight = torch.randint(-128, 128, (150, depth)) if types[1] == torch.int8 else torch.randn(150, depth) * 30
    values = torch.randn(rows, depth), weight, torch.rand(150, groups) / 300
    x, weight, scales = map(torch.Tensor.to, values, types)
    report = explain(function, x, weight, scales)
    assert report._plans[0].binary.cubin.startswith(b"\x7fELF")
    facts = report.to_dict()
    assert (facts["bytes_loaded"], facts["fallbacks"]) == (weight.nbytes, [])
    assert_matches_eager(function, x, weight, scales, device=device)


def stacked(packed):
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def high_first(packed):
    return torch.stack([packed // 16, packed % 16], -1).flatten(-2)


def half_a_group_apart(packed):
    groups = packed.unflatten(-1, (-1, 32))
    return torch.cat([groups & 15, groups >> 4], -1).flatten(-2)


def from_words(packed):
    shifts = torch.arange(0, 8 * packed.itemsize, 4, dtype=packed.dtype, device=packed.device)
    return (packed[..., None] >> shifts & 15).flatten(-2)


def in_groups(unpack, dequantize):
    def linear(x, packed, scales, zeros, table):
        codes = unpack(packed).unflatten(1, (scales.shape[1], -1))
        return F.linear(x, dequantize(codes, scales[..., None], zeros[..., None], table).flatten(1).to(x.dtype))

    return linear


def with_zeros(codes, scales, zeros, _):
    return (codes.to(scales.dtype) - zeros) * scales


def with_long_zeros(codes, scales, zeros, _):
    return (codes.long() - zeros.long()) * scales


def around_eight(codes, scales, *_):
    return (codes.to(torch.int8) - 8) * scales


def with_minimums(codes, scales, zeros, _):
    return zeros / 40 - codes / (1 / scales)


def twos_complement(codes, scales, *_):
    return torch.where(codes > 7, codes.int() - 16, codes) * scales


def wrapping(codes, scales, *_):
    return (codes - 8) * scales


def from_a_table(codes, scales, _, table):
    return table[codes.long()] * scales


def packed_inputs(rows, depth, groups, dtype=torch.bfloat16, word=torch.uint8):
    packed, zeros = torch.randint(256, (40, depth // 2)).byte().view(word), torch.randint(16, (40, groups)).byte()
    return torch.randn(rows, depth).to(dtype), packed, (torch.rand(40, groups) / 30).to(dtype), zeros, torch.randn(16)


def routines(launcher):
    (variant,) = launcher._variants.values()
    assert not variant.plan.slow_paths
    return [op.routine for op in variant.plan.schedule.ops if isinstance(op.routine, Mma)]


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("unpack", "dequantize", "sizes", "form", "span"),
    [
        (stacked, with_zeros, (1, 4480, 35), "UInt4<0>", 128),
        (from_words, with_zeros, (11, 4832, 1, torch.bfloat16, torch.int32), "UInt4<0>", 128),
        (high_first, with_minimums, (2, 4128, 43, torch.float16), "UInt4<1>", 32),
        (high_first, around_eight, (9, 4128, 86, torch.float16), "UInt4<1>", None),
        (stacked, twos_complement, (3, 224, 7), "Lookup4<0", 32),
        (half_a_group_apart, with_long_zeros, (2, 320, 5), "UInt4<0>", 32),
        (stacked, from_a_table, (1, 256, 4), "UInt4<0>", None),
        (high_first, from_a_table, (9, 1120, 35), "UInt4<1>", None),
        (stacked, from_a_table, (2, 256, 16), "UInt4<0>", None),
    ],
)
def test_four_bits(device, launches, unpack, dequantize, sizes, form, span):
    assert_matches_eager(in_groups(unpack, dequantize), *packed_inputs(*sizes), device=device)
    for mma in routines(launches[0]):
        assert mma.dequantizer.format.c_type.startswith(form) and (mma.digits and mma.digits.span) == span


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("codes", "dequantize", "rows", "columns", "depth", "group", "dtype"),
    [
        (stacked, with_zeros, 32, 200, 1280, 128, torch.bfloat16),
        (high_first, with_minimums, 19, 44, 768, 48, torch.float16),
        (stacked, twos_complement, 64, 500, 512, 16, torch.bfloat16),
        (stacked, from_a_table, 17, 44, 8192, 64, torch.bfloat16),
        (torch.int8, with_zeros, 45, 130, 640, 640, torch.float16),
        (FP8, with_zeros, 24, 330, 384, 32, torch.bfloat16),
    ],
)
def test_wgmma_widens_weights(device, monkeypatch, codes, dequantize, rows, columns, depth, group, dtype):
    monkeypatch.delitem(TILINGS, "mma")  # which would take the smaller of these
    in_bytes = isinstance(codes, torch.dtype)
    linear = in_groups(torch.Tensor.float if in_bytes else codes, dequantize)

    def gated(x, gate, up, *scales):
        return linear(x, gate, *scales).sigmoid() * linear(x, up, *scales)

    shape = 2, columns, depth if in_bytes else depth // 2
    gate, up = (torch.randn(shape) * 20).to(codes) if in_bytes else torch.randint(256, shape).byte()
    scales, zeros = torch.rand(columns, depth // group) / 300, torch.randint(16, (columns, depth // group)).byte()
    inputs = torch.randn(rows, depth).to(dtype), gate, up, scales.to(dtype), zeros, torch.randn(16)
    assert "WideningWgmma<" in plan_of(gated, *inputs, target=gpu_of(7)).cuda
    assert_matches_eager(gated, *inputs, device=device, target=gpu_of(7))


@pytest.mark.parametrize(("rows", "target", "once"), [(17, "h100", True), (16, "h100", False), (17, "a100", False)])
def test_wgmma_widens_from_seventeen_rows_on(rows, target, once):
    shapes = [rows, 4096], [6144, 2048], [6144, 32], [6144, 32], [16]
    inputs = (x.new_empty(shape, device="meta") for x, shape in zip(packed_inputs(1, 64, 2), shapes, strict=True))
    ops = plan_of(in_groups(stacked, with_zeros), *inputs, target=target).schedule.ops
    assert any(isinstance(op.routine, WideningWgmma) for op in ops) == once


def test_a_difference_that_wraps_is_a_table(launches):
    assert_matches_eager(in_groups(stacked, wrapping), *packed_inputs(1, 64, 2))
    assert routines(launches[0])[0].dequantizer.table


@pytest.mark.parametrize(
    ("unpack", "dequantize", "word"),
    [
        (stacked, with_zeros, torch.int8),  # only the high nibble has a sign
        (stacked, lambda codes, scales, zeros, _: (codes - zeros) * scales, torch.uint8),  # the difference wraps
        (lambda packed: torch.cat([packed & 15, packed >> 4], -1), with_zeros, torch.uint8),
    ],
)
def test_what_only_looks_like_four_bits(launches, unpack, dequantize, word):
    assert_matches_eager(in_groups(unpack, dequantize), *packed_inputs(1, 64, 2, word=word))
    assert not any("4<" in variant.plan.cuda for variant in launches[0]._variants.values())


def test_a_tables_unused_entry_costs_float16_no_precision():
    x, packed, scales, zeros, table = packed_inputs(1, 256, 4, torch.float16)
    table[15] = 1e9
    assert_matches_eager(in_groups(stacked, from_a_table), x, packed & 0x77, scales, zeros, table)


def test_a_tables_pairs_leave_the_ring_its_room():
    inputs = [x.to("meta") for x in packed_inputs(16, 4096, 64)]
    for smem, has_pairs in ((None, True), (64 * 1024, False)):
        ops = plan_of(in_groups(stacked, from_a_table), *inputs, smem=smem).schedule.ops
        assert {bool(op.routine.pairs) for op in ops if isinstance(op.routine, Mma)} == {has_pairs}


def test_a_short_table_is_not_read_past_its_end():
    x, packed, scales, zeros, table = packed_inputs(1, 64, 2)
    assert_matches_eager(in_groups(stacked, from_a_table), x, packed & 0x77, scales, zeros, table[:8].clone())


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_digits_pass_the_gate_with_outliers(device, dtype):
    x, *weight = packed_inputs(4, 1024, 8, dtype)
    x[0, 5], x[1, ::128], x[2, :128], x[3] = 6745, -6745, 0, x[3] / 1000  # the median size is 0.6745
    function = in_groups(stacked, with_zeros)
    ours = compiled(function, device)(*(tensor.to(device) for tensor in (x, *weight))).cpu()
    exact = function(*(tensor.double() if tensor.is_floating_point() else tensor for tensor in (x, *weight)))
    assert all(judge(*rows).passed for rows in zip(ours, function(x, *weight), exact, strict=True))


@pytest.mark.emulated
def test_digits_keep_nan_and_infinity_to_their_rows(device):
    x, *weight = (tensor.to(device) for tensor in packed_inputs(3, 256, 2))
    x[0, 3], x[2, 200] = torch.nan, -torch.inf
    result = compiled(in_groups(stacked, with_zeros), device)(x, *weight)
    assert result[::2].isnan().all() and result[1].isfinite().all()


@pytest.mark.emulated
def test_experts_in_four_bits(device):
    def experts(x, packed, scales, ids):
        return x @ ((stacked(packed[ids]).to(x.dtype) - 8) * scales[ids]).mT

    packed, scales = torch.randint(256, (5, 72, 128)).byte(), (torch.rand(5, 72, 1) / 30).bfloat16()
    inputs = torch.randn(3, 2, 256).bfloat16(), packed, scales, torch.tensor([4, 0, 3])
    facts = explain(experts, *inputs).to_dict()
    assert (facts["bytes_loaded"], facts["slow_paths"]) == (3 * packed[0].nbytes, [])
    assert_matches_eager(experts, *inputs, device=device)


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", [torch.int8, FP8])
def test_quantized_experts(device, dtype):
    def experts(x, weights, scales, ids):
        chosen = weights[ids].to(x.dtype).unflatten(2, (4, -1)) * scales[ids][..., None]
        return x @ chosen.flatten(2).mT

    weights, scales = torch.randint(-128, 128, (5, 72, 256)).to(dtype), (torch.rand(5, 72, 4) / 300).bfloat16()
    inputs = torch.randn(3, 2, 256).bfloat16(), weights, scales, torch.tensor([4, 0, 3])
    facts = explain(experts, *inputs).to_dict()
    assert (facts["bytes_loaded"], facts["slow_paths"]) == (3 * weights[0].nbytes, [])
    assert_matches_eager(experts, *inputs, device=device)


@pytest.mark.emulated
def test_every_float8_is_widened_exactly(device):
    values = torch.arange(256, dtype=torch.uint8, device=device).view(FP8)
    torch.testing.assert_close(
        compiled(lambda x: x.float(), device)(values), values.float(), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.emulated
def test_rows_of_float8_are_gathered(device):
    def rows(table, ids):
        return table[ids].float(), table.index_select(1, ids)

    assert_matches_eager(rows, torch.randn(9, 24).to(FP8), torch.tensor([8, 0, 3]), device=device)


def test_a_decoder_in_int8(device, launches):
    model, decoding = in_int8(decoder(LLAMA, device)), Decoding(batch=2, prompt=9, steps=3, capacity=64)
    assert all(verdict.passed for verdict in decoding.judge(model, compiled(model, device)).values())
    assert len(launches) == decoding.steps


@pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "Float8WeightOnlyConfig", "IntxWeightOnlyConfig"])
def test_torchao(device, config):
    quantization = pytest.importorskip(
        "torchao.quantization", reason="`make test` installs it, but a GPU machine may lack it"
    )
    layer, x = torch.nn.Linear(512, 256).to(device, torch.bfloat16), torch.randn(2, 512).to(device, torch.bfloat16)
    quantization.quantize_(layer, getattr(quantization, config)())
    facts = explain(layer, x).to_dict()
    assert (facts["bytes_loaded"], facts["fallbacks"]) == (512 * 256, [])
    weight = layer.weight.qdata.double() * layer.weight.scale.double()
    assert judge(compiled(layer, device)(x), layer(x), x.double() @ weight.T + layer.bias.double()).passed
