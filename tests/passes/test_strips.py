"""Weights that lie as `[in, out]` are streamed where they lie, in strips of columns."""

import pytest
import torch
from support import compiled, gpu_of, newest_ops
from torch import nn
from transformers.pytorch_utils import Conv1D

from vdc_compiler import offload
from vdc_compiler.ir.routines.loads import LoadStrip


def integers(*shape, device, dtype=torch.bfloat16):
    """Small ones, so that the sums are exact."""
    return torch.randint(-1, 2, shape, device=device).to(dtype)


def strips(launches):
    return [op.routine for op in newest_ops(launches[-1]) if isinstance(op.routine, LoadStrip)]


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "dtype", "like"),
    [(1, 720, 520, torch.bfloat16, "h100"), (19, 1808, 72, torch.float16, "a100")],
    ids=["wide and ragged", "narrow, in chunks"],
)
def test_a_strip_of_any_width(device, launches, rows, depth, columns, dtype, like):
    x, weight = (integers(*shape, device=device, dtype=dtype) for shape in ([rows, depth], [depth + 16, columns + 8]))
    ours = compiled(lambda x, weight: x @ weight[16:, 8:], device, target=gpu_of(3, like))(x, weight)
    assert torch.equal(ours, (x.double() @ weight[16:, 8:].double()).to(dtype)) and strips(launches)


@pytest.mark.emulated
@pytest.mark.parametrize(("columns", "pitch_bytes"), [(16, 32), (32, 64), (48, 96), (64, 128), (128, 272)])
def test_a_box_of_each_layout(device, launches, columns, pitch_bytes):
    """The last strip is narrower than its box, and the last tile shorter."""
    x, weight = integers(3, 592, device=device), integers(592, 3 * columns - 8, device=device)
    ours = compiled(torch.mm, device, target=gpu_of(3))(x, weight)
    assert torch.equal(ours, (x.double() @ weight.double()).bfloat16())
    assert [load.boxes["last_box"][:2] for load in strips(launches)] == [(2 * columns - 16, pitch_bytes)]


@pytest.mark.emulated
def test_a_weight_whose_rows_are_one_in_memory(device, launches):
    x, weight = integers(2, 128, device=device), integers(1, 192, device=device).expand(128, -1)
    assert torch.equal(compiled(torch.mm, device, target=gpu_of(3))(x, weight), x @ weight) and strips(launches)


@pytest.mark.emulated
def test_a_shallow_weight_streams_if_scalar_loops_would_take_long(device, launches):
    """Such are the heads of latent attention's map, in a batch."""
    x, weights = integers(33, 32, 16, device=device), integers(33, 16, 256, device=device)
    assert torch.equal(compiled(torch.bmm, device)(x, weights), torch.bmm(x, weights)) and strips(launches)


@pytest.mark.emulated
def test_experts_with_biases_and_interleaved_halves(device, launches):
    def experts(x, weights, biases, chosen):
        both = torch.bmm(x[:, None], weights[chosen])[:, 0] + biases[chosen]
        return both[:, ::2] * both[:, 1::2].sign()

    inputs = [integers(*shape, device=device) for shape in ([3, 144], [5, 144, 208], [5, 208])]
    chosen = torch.tensor([4, 0, 4], device=device)
    assert torch.equal(compiled(experts, device)(*inputs, chosen), experts(*inputs, chosen))
    assert all(load.index for load in strips(launches)) and strips(launches)


def test_both_layouts_of_one_input_from_a_pool(device, launches):
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up, self.usual = Conv1D(64, 128), Conv1D(64, 128), nn.Linear(128, 64)

        def forward(self, x):
            return self.gate(x) * self.up(x) + self.usual(x)

    model, x = Both().to(device, torch.bfloat16), torch.randn(2, 128, device=device).bfloat16()
    before = compiled(model, device)(x)
    torch.testing.assert_close(before, model(x), rtol=0.02, atol=0.02)
    offload(model, ["gate", "up"])
    assert torch.equal(compiled(model, device)(x), before) and strips(launches)
