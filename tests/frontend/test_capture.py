"""A graph behaves as eager does, whether or not one pass can trace it."""

import pytest
import torch

from vdc_compiler.frontend import capture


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


def fills_a_result_by_parts(x, y):
    z = torch.zeros(2, 8)
    z[0, 2:6], before = x[:4], z.sum()
    z[1] = z[0] + y
    z[:, 1::3].mul_(3)
    return z.T[1:] + before


def writes_a_part_under_a_view(x, y):
    whole = x.view(2, 4)
    x[4:] = y[:4]
    return whole + 1


def returns_an_input_with_a_part_written(x, y):
    x[4:] = y[:4]
    return x


def writes_a_row_of_an_expanded_result(x, y):
    rows = (x + 1).expand(3, 8)
    rows[1] = y
    return rows * 2


def reshapes_in_place(x, y):
    return (x + 1).unsqueeze_(0).sum(1) + y


def writes_a_list(x, y):
    torch._foreach_mul_([x, y], 2)
    return x + y


def writes_out(x, y):
    return torch.add(x, y, out=torch.empty(8))


def interleaves_rows(x, y):
    rows = torch.stack([x, y * 3, x - y])
    first, (left, _) = rows[0], rows.split(4, dim=1)
    for row in (1, 2):
        first[row::3] = rows[row, row::3]
        seen = first[:4].add_(left[0] * 2)
    return torch.cat([first, seen, left.flatten()])


def writes_through_a_reshape(x, y):
    (z := x + 1).view(2, 4)[0] = y[:4]
    return z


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
        (writes_a_part_of_an_input, 0, True),
        (fills_a_result_by_parts, 0, True),
        (writes_a_part_under_a_view, 0, True),
        (writes_under_a_view, 0, True),
        (interleaves_rows, 0, True),
        (writes_an_input, 4, False),
        (writes_through_a_reshape, 0, False),
        (returns_an_input_with_a_part_written, 0, False),
        (writes_a_row_of_an_expanded_result, 0, False),
        (reshapes_in_place, 0, False),
        (writes_a_list, 0, False),
        (writes_out, 0, False),
        (writes_a_wider_type, 0, False),
        (returns_a_part_of_what_it_writes, 0, False),
        (writes_with_a_custom_op, 0, False),
    ],
)
def test_writes_and_aliases(function, start, takes_one_pass, monkeypatch):
    calls, aot_autograd = [], capture.aot_autograd
    monkeypatch.setattr(capture, "aot_autograd", lambda **options: calls.append(options) or aot_autograd(**options))
    ours = run(torch.compile(function, backend="vdcores", fullgraph=True), start)
    torch.testing.assert_close(ours, run(function, start), rtol=0, atol=0)
    assert takes_one_pass == (not calls)


def test_views_of_a_written_input_lie_where_they_do_in_eager_as_sizes_vary():
    def function(x):
        return x.add_(1).flatten(), x * 2, x[1:, len(x) :].T, x

    ours = torch.compile(function, backend="vdcores", dynamic=True)
    for start, rows in ((3, 5), (8, 6), (0, 6)):
        results = [run(torch.arange(60.0)[start:][: 8 * rows].view(rows, 8)) for run in (ours, function)]
        torch.testing.assert_close(*results, rtol=0, atol=0)
        assert len({(x[2].storage_offset(), x[2].stride()) for x in results}) == 1


def test_autograd_sees_a_write():
    x, weight = torch.ones(4), torch.ones(4, requires_grad=True)
    with torch.enable_grad():
        product = (x * weight).sum()
    torch.compile(lambda x: x.mul_(2).sum(), backend="vdcores")(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_a_graph_may_leave_gradients_on():
    def function(x):
        torch.set_grad_enabled(True)
        return x + 1

    torch.compile(function, backend="vdcores")(torch.ones(4))
    assert torch.is_grad_enabled()
