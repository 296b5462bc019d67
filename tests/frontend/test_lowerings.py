"""What PyTorch's samples (`opinfo.py`) do not reach: extreme values, long rows, bad indices and refusals."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from support import assert_matches_eager, compiled
from torch import randint, randn
from torch.nn import functional as F

from vdc_compiler import CompileError, LaunchError, explain

NAN, INF = float("nan"), float("inf")
EXTREMES = [0.0, -0.0, 1, -1, 0.1, -0.5, 2.5, -3, 7, 1e-9, 1e9, -100, NAN, INF, -INF]


def test_a_draw_of_pytorchs_samples():
    draw = ["--entries", "60", "--dtypes", "2", "--samples", "3", "--jobs", "1", "--device", "cpu"]
    done = subprocess.run(
        [sys.executable, Path(__file__).parents[1] / "helpers" / "opinfo.py", *draw], capture_output=True, text=True
    )
    assert done.returncode == 0 and "of 60 entries" in done.stdout, done.stdout + done.stderr


def functions(a, b):
    unary = (
        "acos acosh asin asinh atan atanh cosh sinh log10 erfc erfinv sign frac angle signbit isinf nan_to_num logit"
    )
    binary = "atan2 hypot copysign fmax fmin fmod remainder floor_divide logaddexp xlogy"
    return (
        [getattr(torch, name)(b) for name in unary.split()],
        [getattr(torch, name)(a, b) for name in binary.split()],
        [a.div(b, rounding_mode="trunc"), F.elu(b), F.mish(b), F.logsigmoid(b), b.round(decimals=2)],
    )


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_extreme_floats(device, dtype):
    """Compared element by element, since the largest values would hide the others' errors from the gate."""
    a, b = torch.tensor(EXTREMES, dtype=dtype)[:, None], torch.tensor(EXTREMES, dtype=dtype)
    torch.testing.assert_close(compiled(functions)(a, b), functions(a, b), equal_nan=True)


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int64], ids=str)
def test_extreme_integers(device, dtype):
    def arithmetic(a, b):
        return a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a**b, a**5, a // 3, a.sign()

    limits = torch.iinfo(dtype)
    b = torch.tensor([n for n in (limits.min + 1, limits.max, 1, 2, 3, 65, -1, -2, -7) if n >= limits.min], dtype=dtype)
    assert_matches_eager(arithmetic, F.pad(b, (0, 1))[:, None], b)


@pytest.mark.emulated
def test_integer_division_never_traps(device):
    least = torch.iinfo(torch.int64).min
    assert compiled(torch.floor_divide)(torch.tensor([least, 5, 6]), torch.tensor([-1, 0, 3]))[::2].tolist() == [
        least,
        2,
    ]


def with_ties(*shape):
    return torch.tensor(EXTREMES)[randint(len(EXTREMES), shape)]


def scans(x, n):
    return (
        x.cumsum(1),
        n.cumsum(0),
        (n > 0).cumsum(-1, dtype=torch.int32),
        (x[:, :99] / 99 + 1).cumprod(1),
        *n.cummin(1),
    )


def orders(x):
    return *x.sort(stable=True), *x.sort(dim=0, descending=True, stable=True), *x.cummax(1), x.nanmedian(0).values


def accumulations(x, at, rows):
    spread = at[:, None].expand_as(rows)
    return (
        x.index_add(0, at, rows, alpha=2),
        x.index_put((at - 6, at), rows[:, 0], accumulate=True),
        [x.scatter_reduce(0, spread, rows, how, include_self=False) for how in ("amax", "mean")],
        torch.histc(at.float(), 6, 0, 5),
    )


def of_empty(x, empty):
    sums = empty.sum(1), empty.prod(), empty.mean(1), empty.all(), x + empty @ empty.T
    return sums, F.pad(empty, (1, 1), value=2.0), x.split([0, 3, 0])[1] * 2, empty.sort()


def rotates(x, table, at):
    rotated = torch.view_as_complex(x.float().view(2, 4, -1, 2)) * table[at].unsqueeze(1)
    spin = torch.polar(torch.ones_like(x[..., :1]), x[..., 1:2]) * 2
    return (
        torch.view_as_real(rotated).flatten(-2),
        torch.view_as_real(rotated * spin),
        rotated.transpose(0, 1) * x[0, 0, 0],
    )


@pytest.mark.emulated
def test_complex_rotations(device):
    inputs = randn(2, 4, 16), randn(9, 8, dtype=torch.complex64), torch.tensor([7, 2])
    torch.testing.assert_close(compiled(rotates)(*inputs), rotates(*inputs))


@pytest.mark.parametrize(
    "function",
    [
        lambda z: z.conj() * z,
        lambda z: torch.linalg.solve(z[:, :3], z[:, 1:], left=False) * 2,
        lambda z: torch.view_as_real(z * z).sum() + (z * z).abs(),
        lambda z: z.mul_(z).real + 1,
        lambda z: (z * 2).to(torch.float32) * z.to(torch.bool),
        lambda z: (z * 1j)[:0] * 2,
        lambda z: z.to(torch.complex32).to(torch.complex64) * z,
        lambda z: torch.view_as_real(z).mul_(2) + 1,
    ],
)
@pytest.mark.filterwarnings("ignore:Casting complex", "ignore:ComplexHalf")
def test_other_complex_ops_run_on_aten(function):
    ours, eager = (z := randn(3, 4, dtype=torch.complex64)), z.clone()
    torch.testing.assert_close((compiled(function, fallback="aten")(ours), ours), (function(eager), eager))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_numbers_round_as_in_eager(dtype):
    def divisions(x):
        return x.fmod(6.283185307), x % 6.283185307, x.div(0.1, rounding_mode="trunc"), x // 0.1

    x = torch.tensor([1000, 0.7, -33], dtype=dtype)
    torch.testing.assert_close(compiled(divisions)(x), divisions(x), rtol=0, atol=0)


@pytest.mark.emulated
def test_shifts(device):
    def shifts(x, counts):
        pairs = [(x.to(dtype), counts.to(dtype)) for dtype in (torch.uint8, torch.int8, torch.int32, torch.int64)]
        return [(x << n, x >> n, x >> 4 & 15) for x, n in pairs]

    counts = torch.tensor([0, 1, 7, 8, 31, 32, 63, 64, -1])
    assert_matches_eager(shifts, torch.tensor([[-(2**40) - 77], [201]]), counts, device=device)


def test_a_running_product_overflows_only_where_a_prefix_does():
    assert not compiled(torch.cumprod)(torch.tensor([0.0] + [20.0] * 63), 0).any()


def test_a_mask_is_not_broadcast():
    with pytest.raises(IndexError, match="shape of the mask"):
        compiled(torch.index_put, fallback="aten")(randn(3, 3), [randn(3, 1) > 0], torch.tensor(0.0))


def test_what_a_decomposition_refuses_runs_on_aten():
    nowhere = torch.zeros(3, dtype=torch.bool)
    assert_matches_eager(lambda *args: torch.masked_scatter(*args), randn(3), nowhere, randn(0), fallback="aten")


PROGRAMS = {
    "scans": (scans, lambda: [randn(2, 1100), randint(-9, 9, (33, 70))]),
    "orders": (orders, lambda: [with_ties(5, 70)]),
    "accumulations": (accumulations, lambda: [randn(6, 9), randint(5, (40,)), randn(40, 9)]),
    "masks": (
        lambda x, y: (x.masked_scatter(x > 0, y), x.index_put((x[:, 0] > 0,), y[0])),
        lambda: [randn(7, 9), randn(63)],
    ),
    "of-empty": (of_empty, lambda: [randn(3, 3), randn(3, 0)]),
}


@pytest.mark.emulated
@pytest.mark.parametrize("name", PROGRAMS)
def test_program(device, name):
    function, inputs = PROGRAMS[name]
    assert_matches_eager(function, *inputs())


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize(
    "make",
    [
        lambda: with_ties(2, 5000),
        lambda: torch.full((1, 257), -INF),
        lambda: torch.full((1, 257), NAN),
        lambda: randint(2, (300,)) * 255,
    ],
)
def test_topk_of_long_rows_is_the_start_of_the_stable_order(make, largest):
    x = make()
    x = x if x.is_floating_point() else x.to(torch.uint8)
    expected = [result[..., :5] for result in x.sort(descending=largest, stable=True)]
    torch.testing.assert_close(
        list(compiled(torch.topk)(x, 5, largest=largest)), expected, rtol=0, atol=0, equal_nan=True
    )


def test_grouped_matmuls():
    x, weights, ends = randn(7, 32).bfloat16(), randn(4, 16, 32).bfloat16().mT, torch.tensor([2, 2, 3, 7]).int()
    expected = (x.double()[:, None] @ weights.double()[[0, 0, 2, 3, 3, 3, 3]]).squeeze(1).bfloat16()
    torch.testing.assert_close(compiled(torch._grouped_mm)(x, weights, ends), expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, at: x.index_add(0, at, x[:1]),
        lambda x, at: x.scatter_add(0, at, x),
        lambda x, at: x.index_fill(0, at, 1),
        lambda x, at: x.take(at),
        lambda x, at: x[:1].expand(4)[at],
    ],
)
def test_a_bad_index_is_never_dropped(function):
    with pytest.raises(LaunchError, match="index 4"):
        compiled(function)(randn(4), torch.tensor([4]))


def test_a_long_sort_goes_to_aten():
    (fallback,) = explain(torch.sort, torch.empty(5000, device="meta")).to_dict()["fallbacks"]
    assert "25,000,000 pairs" in fallback["reason"]
    with pytest.raises(CompileError, match=r"aten\.sort.* pairs"):
        explain(torch.sort, torch.empty(100_000, device="meta"), options={"fallback": "error"})


def test_a_composite_falls_back_whole_and_under_the_users_name():
    report = explain(lambda x: x.median(), torch.empty(5000, device="meta")).to_dict()
    assert [fallback["op"] for fallback in report["fallbacks"]] == ["aten.median"] and not report["launches"]


@pytest.mark.emulated
def test_selections_from_long_rows(device):
    def selections(x):
        ends = [x.topk(20, largest=largest).values for largest in (True, False)]
        return x.argmax(1), x.min(1), x.T.argmin(0), x[:2].argmax(), ends

    x = torch.randint(-50, 50, (4, 33_001)).float()  # many are equal
    x[1, -1], x[2, [20_000, 31_000]], x[3, 40:] = 60, float("nan"), float("-inf")
    assert_matches_eager(selections, x, device=device)


def test_topk_takes_the_first_of_equals(device):
    x = torch.randint(9, (2, 5000), device=device).float()
    x[1, :4990] = float("nan")
    for largest in (True, False):
        positions = compiled(partial(torch.topk, k=30, largest=largest), device)(x).indices
        assert torch.equal(positions, x.sort(descending=largest, stable=True).indices[:, :30])
