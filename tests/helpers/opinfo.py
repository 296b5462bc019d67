"""PyTorch's own samples of its inference ops, through `torch.compile`, against eager. `make test-ops` runs them all.

It is a program and not a test module, because importing PyTorch's test suite changes global settings.
"""

import argparse
import logging
import multiprocessing
import os
import random
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy
from functools import cache, partial
from itertools import chain, groupby

import emulator
import torch
from torch.testing._internal import common_methods_invocations as suite
from torch.utils._pytree import tree_leaves, tree_map_only
from tuning import tune_process

from vdc_compiler import CompileError
from vdc_compiler.cli.gate import judge
from vdc_compiler.cpython import on_a_roomy_stack
from vdc_compiler.ir.expr.scalar import DTYPES, type_name
from vdc_compiler.runtime.launcher import Variant

# Every unary, binary and reduction entry is run, and these. A name stands for all of its variants.
OTHER_ENTRIES = {
    "pointwise": "addcdiv addcmul clamp lerp logaddexp2 masked_fill to where gelu glu hardswish leaky_relu",
    "comparisons": "allclose bucketize equal isin searchsorted",
    "reductions": "aminmax bincount dist histc logsumexp max median min mode nanmedian norm std_mean sum_to_size trace "
    "var_mean",
    "matmuls": "__rmatmul__ addbmm addmm addmv addr baddbmm bilinear bmm dot einsum inner kron linalg.multi_dot "
    "linalg.vecdot linear matmul mm mv outer tensordot vdot",
    "convolutions": "conv1d conv2d",
    "softmax": "log_softmax softmax softmin torch.ops.aten._safe_softmax.default scaled_dot_product_attention",
    "norms": "batch_norm cosine_similarity group_norm instance_norm layer_norm native_group_norm native_layer_norm "
    "normalize rms_norm",
    "indexing": "__getitem__ diagonal_scatter embedding gather index_add index_copy index_fill index_put index_reduce "
    "index_select masked_scatter masked_select nonzero one_hot put repeat_interleave scatter scatter_add "
    "scatter_reduce select_scatter slice_scatter take take_along_dim tril triu",
    "views": "H T as_strided atleast_1d atleast_2d atleast_3d broadcast_tensors broadcast_to chunk clone contiguous "
    "diag diag_embed diagonal dsplit expand expand_as flatten flip fliplr flipud hsplit mH mT meshgrid movedim narrow "
    "permute pixel_shuffle pixel_unshuffle ravel repeat reshape reshape_as roll rot90 select slice split "
    "split_with_sizes squeeze t tensor_split tile transpose unbind unflatten unfold unsqueeze view view_as vsplit",
    "cat": "block_diag cat column_stack constant_pad_nd dstack hstack pad stack vstack",
    "scans": "cummax cummin cumprod cumsum diff logcumsumexp",
    "selection": "argsort kthvalue msort sort topk",
}
SPECIAL_FUNCTIONS = ("special.", "digamma", "i0", "igamma", "lgamma", "mvlgamma", "polygamma")
NOT_INFERENCE_OPS = ("jiterator", "hash_tensor", "bmm.triton", "nn.functional.rrelu")  # not ATen's, or random

ON_ATEN = {
    "a size or a Python value that depends on data": "__getitem__ allclose bincount equal index_put masked_select "
    "narrow nn.functional.one_hot nonzero repeat_interleave tensor_split",
    "a tensor on the CPU beside one on the GPU": "masked_fill",
    "complex numbers": "chalf complex polar",
    "the storage around a tensor": "as_strided as_strided.partial_views",
    "no lowering": "frexp gcd histc lcm ldexp logcumsumexp mode nextafter nn.functional.bilinear norm.nuc",
}
"""Entries with a sample that is not lowered, by the reason. Their results are checked all the same."""

SAMPLES_A_LAUNCH = 24
REFERENCES = {
    "sort": lambda x, dim=-1, descending=False, stable=True: x.sort(dim=dim, descending=descending, stable=True),
    "argsort": lambda x, dim=-1, descending=False, stable=True: x.argsort(dim=dim, descending=descending, stable=True),
    "addcdiv": lambda x, a, b, value=None: x.addcdiv(a, b) if value is None else x + a / b * value,
}
"""Our sort is always stable. And Dynamo turns `addcdiv` into three ops, each rounded, before any backend sees it."""
TOLERANCES = {("nn.functional.scaled_dot_product_attention", torch.float32): {"atol": 5e-5, "rtol": 5e-6}}
"""For entries that override PyTorch's default tolerance."""
TIES_IN_ANY_ORDER = {"topk", "kthvalue", "median", "nanmedian", "mode"}


def words(table):
    return {word for text in table.values() for word in text.split()}


@cache
def entries():
    named = words(OTHER_ENTRIES)
    kinds = suite.UnaryUfuncInfo | suite.BinaryUfuncInfo | suite.ReductionOpInfo
    chosen = {
        entry.full_name: entry
        for entry in suite.op_db
        if isinstance(entry, kinds)
        or entry.name.removeprefix("nn.functional.") in named - {"unfold"}
        or entry.name in named
        if not entry.full_name.startswith(SPECIAL_FUNCTIONS + NOT_INFERENCE_OPS)
        if entry.supported_dtypes("cpu") & set(DTYPES)
    }
    attention = chosen["nn.functional.scaled_dot_product_attention"]
    attention.op = torch.nn.functional.scaled_dot_product_attention  # without the seeding, which Dynamo cannot trace
    return chosen


def call_all(op, calls):
    return [op(*args, **kwargs) for args, kwargs in calls]


def precise(value):
    if isinstance(value, torch.dtype):
        return torch.float64 if value.is_floating_point else value
    return value.double() if value.is_floating_point() else value


def check(entry, dtype, call, ours, eager):
    """Within PyTorch's tolerance of eager or, where eager itself errs by more, through the accuracy gate."""
    try:
        return torch.testing.assert_close(ours, eager, equal_nan=True, **TOLERANCES.get((entry.name, dtype), {}))
    except AssertionError:
        if entry.name in TIES_IN_ANY_ORDER and isinstance(eager, tuple):
            return check_selection(entry, call, ours, eager)
        (reference,) = call_all(entry.op, tree_map_only((torch.Tensor, torch.dtype), precise, [deepcopy(call)]))
        for result, eagers, exact in zip(*map(tree_leaves, (ours, eager, reference)), strict=True):
            finite = exact.isfinite() & eagers.isfinite() & eagers.is_floating_point()
            torch.testing.assert_close(result[~finite], eagers[~finite], equal_nan=True)
            if finite.any():
                verdict = judge(result[finite], eagers[finite], exact[finite])
                assert verdict.passed, verdict


def check_selection(entry, call, ours, eager):
    """Eager may return any of several equal elements, and in any order unless `sorted` is set."""
    (x, *args), kwargs = call
    names = ("k", "dim", "largest", "sorted") if entry.name in ("topk", "kthvalue") else ("dim",)
    given = {"dim": -1, "sorted": True} | dict(zip(names, args, strict=False)) | kwargs
    dim, (values, positions) = given["dim"], ours
    in_order = (lambda values: values) if given["sorted"] else (lambda values: values.sort(dim).values)
    torch.testing.assert_close(in_order(values), in_order(eager[0]), rtol=0, atol=0, equal_nan=True)
    if values.dim() < x.dim():
        values, positions = values.unsqueeze(dim), positions.unsqueeze(dim)
    torch.testing.assert_close(x.gather(dim, positions), values, rtol=0, atol=0, equal_nan=True)
    assert not x.dim() or positions.sort(dim).values.diff(dim=dim).all()


def run_batch(entry, calls, device, dynamic):
    """The compiled results, and the reason if any op had to fall back to ATen."""

    def run(fallback):
        torch._dynamo.reset()
        options = {"fallback": fallback} | ({"target": "tiny"} if device == "cpu" else {})
        fullgraph = fallback == "error"  # Otherwise an op that Dynamo cannot trace would count as lowered.
        return torch.compile(call_all, backend="vdcores", dynamic=dynamic, fullgraph=fullgraph, options=options)(
            entry.op, deepcopy(calls)
        )

    try:
        return run("error"), None
    except (CompileError, torch._dynamo.exc.TorchDynamoException) as refusal:
        if isinstance(refusal, CompileError) and not str(refusal).startswith("Cannot lower"):
            raise
        return run("aten"), str(refusal).splitlines()[0].split(". Pass options")[0]


def samples_of(entry, dtype, device):
    torch.manual_seed(0)
    for sample in entry.sample_inputs(device, dtype):
        if entry.name == "__rmod__" and not dtype.is_floating_point:  # the entry keeps zeros out of the wrong operand
            sample.input.masked_fill_(sample.input == 0, 1)
        if (
            not sample.kwargs.get("dropout_p") and "max_norm" not in sample.kwargs
        ):  # Dropout is random; max_norm writes.
            yield (sample.input, *sample.args), sample.kwargs


@torch.no_grad()
def run_entry(name, dtype, settings):
    """The number of samples, the wrong results, and the reasons for fallbacks."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    if settings.emulate:
        Variant.simulate = emulator.run
    entry, chance, device = entries()[name], random.Random(f"{settings.seed} {name} {dtype}"), settings.device
    samples = some(list(enumerate(samples_of(entry, dtype, device))), settings.samples, chance)
    wrong, refusals = [], set()
    for start in range(0, len(samples), SAMPLES_A_LAUNCH):
        numbers, calls = zip(*samples[start : start + SAMPLES_A_LAUNCH], strict=True)
        number = numbers
        try:
            expected = call_all(REFERENCES.get(name, entry.op), deepcopy(calls))
            results, refusal = run_batch(entry, calls, device, settings.dynamic)
            refusals |= {refusal} - {None}
            for number, *case in zip(numbers, calls, results, expected, strict=True):  # noqa: B007
                check(entry, dtype, *case)
        except Exception as error:
            wrong.append(f"{type_name(dtype)}, sample {number}: {' '.join(repr(error).split())[:300]}")
    return len(samples), wrong, refusals


def dtypes_of(name, settings):
    dtypes = [dtype for dtype in DTYPES if dtype in entries()[name].supported_dtypes(settings.device)]
    return some(dtypes, settings.dtypes, random.Random(f"{settings.seed} {name}"))


def some(choices, most, chance):
    """A random draw of `most` choices, or all of them if `most` is None."""
    return chance.sample(choices, most) if most and most < len(choices) else choices


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="entries to run (default: all)")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--emulate", action="store_true", help="run the generated CUDA on the CPU, not the simulator")
    parser.add_argument("--dynamic", action="store_true", help="make the sizes symbols")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count(), 16))
    parser.add_argument("--seed", type=int, default=0)
    for kind in ("entries", "dtypes", "samples"):
        parser.add_argument(f"--{kind}", type=int, help=f"draw this many {kind} by the seed")
    settings = parser.parse_args()
    names = settings.names or some(sorted(entries()), settings.entries, random.Random(settings.seed))

    tune_process()
    samples, lowered, failed = 0, 0, 0
    with ProcessPoolExecutor(settings.jobs, multiprocessing.get_context("spawn"), tune_process) as pool:
        cases = [(name, dtype) for name in names for dtype in dtypes_of(name, settings)]
        outcomes = (pool.map if settings.jobs > 1 else map)(
            partial(run_entry, settings=settings), *zip(*cases, strict=True)
        )
        for name, group in groupby(zip(cases, outcomes, strict=True), lambda pair: pair[0][0]):
            counts, wrongs, reasons = zip(*(outcome for _, outcome in group), strict=True)
            count, wrong, refusals = sum(counts), list(chain(*wrongs)), set(chain(*reasons))
            samples, lowered = samples + count, lowered + (not wrong and not refusals)
            failed += bool(wrong or (refusals and name not in words(ON_ATEN)))
            for line in (*(f"WRONG in {what}" for what in wrong), *(f"on ATen: {why}" for why in sorted(refusals)[:1])):
                print(f"{name}: {line}", flush=True)
    print(f"{samples} samples of {len(names)} entries on {settings.device}; {lowered} entries wholly lowered, ", end="")
    print(f"which is {lowered / len(names):.1%}; {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(on_a_roomy_stack(main))
