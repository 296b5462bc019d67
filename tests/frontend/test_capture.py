"""A graph that is traced for inference alone behaves as eager does, whether or not one pass can trace it."""

from functools import partial

import pytest
import torch

from vdc_compiler.frontend import capture
from vdc_compiler.runtime.executable import Executable
from vdc_compiler.runtime.options import Options


@torch.library.custom_op("tests::double_in_place", mutates_args=["x"])
def double_in_place(x: torch.Tensor) -> None:
    x.mul_(2)


def writes_an_input(x, y):
    before = x[:4].sum()
    x[y.long().flip(0)[:2] % 8] = before
    return x.mul_(2) + y


def writes_a_part_of_an_input(x, y):
    x[4:].mul_(2)
    return x + y


def writes_under_a_view(x, y):
    part = (z := x + 1)[:4]
    return z.mul_(y).sum() + part


def writes_a_wider_type(x, y):
    return x.half().add_(y / 3) + y


def writes_a_result(x, y):
    return (x + 1).mul_(y)


def returns_a_part_of_an_input(x, y):
    y.mul_(2)
    return x[2:]


def returns_a_part_of_what_it_writes(x, y):
    return x.add_(y)[2:]


def writes_with_a_custom_op(x, y):
    double_in_place(x)
    return x + y


def run(function, start):
    """The second argument begins at `start`, in the memory of the first. A write to the result shows its aliases."""
    memory = torch.arange(16.0)
    result = function(memory[:8], memory[start:][:8] if start else torch.arange(8.0))
    return result.neg_(), memory


@pytest.mark.parametrize(
    ("function", "start", "takes_one_pass"),
    [
        (writes_an_input, 0, True),
        (writes_a_result, 4, True),
        (returns_a_part_of_an_input, 0, True),
        (writes_an_input, 4, False),
        (writes_a_part_of_an_input, 0, False),
        (writes_under_a_view, 0, False),
        (writes_a_wider_type, 0, False),
        (returns_a_part_of_what_it_writes, 0, False),
        (writes_with_a_custom_op, 0, False),
    ],
)
def test_writes_and_aliases(function, start, takes_one_pass, monkeypatch):
    calls, aot_autograd = [], capture.aot_autograd
    monkeypatch.setattr(capture, "aot_autograd", lambda **options: calls.append(options) or aot_autograd(**options))
    backend = partial(capture.capture, compiler=partial(Executable, options=Options()), is_inference=True)
    ours = run(torch.compile(function, backend=lambda *args: backend(*args), fullgraph=True), start)
    torch.testing.assert_close(ours, run(function, start), rtol=0, atol=0)
    assert takes_one_pass == (not calls)
