"""Under on_fault="report", poisons the outputs of a call in which more work follows a launch.

That work could turn the launch's poison into a plausible value, as an argmax does. So the launches of such a call share
one stop word, and a last small kernel reads it and overwrites the call's outputs.
"""

from collections.abc import Sequence
from functools import cache
from itertools import chain
from struct import pack
from typing import Any

import torch
from torch import Tensor

from ..frontend.partition import Partition
from ..frontend.stitch import Stitched
from ..ir.expr.size import Values
from ..ir.program import poison_of
from .standalone import Standalone

_OUTPUTS = 160  # for each launch
KERNEL = Standalone("engine/call_end.cuh", "end_call", 1024, OUTPUTS=_OUTPUTS)
_poison_of = cache(poison_of)


def has_work_after_a_launch(partition: Partition) -> bool:
    launches = list(partition.by_level)
    return len(launches) > 1 or any(partition.levels[node] >= level for level in launches for node in partition.on_aten)


def poisoning_at_its_end(call: Stitched, partition: Partition) -> Stitched:
    """Until the call ends, a failed launch leaves zeros, because poison could trip an assertion in ATen.

    A call with collectives is the exception: its launches leave poison, so that the other ranks see the failure. The
    upper half of `words` tells the kernel which to do, and the lower half is the stop word.
    """
    device, words = partition.device, -1 if partition.collectives else (1 << 32) - 1
    places: list[int] | None = None

    def guarded(args: list[Any], values: Values, _: int) -> Sequence[Any]:
        nonlocal places
        stop_word = torch.full((1,), words, dtype=torch.int64, device=device)
        outputs = call(args, values, stop_word.data_ptr())
        places = _new_outputs(outputs, args, device) if places is None else places
        with torch.cuda.device(device):
            for first in range(0, len(places), _OUTPUTS):
                _end(stop_word, [outputs[place] for place in places[first : first + _OUTPUTS]])
        return outputs

    return guarded


def _new_outputs(outputs: Sequence[Any], args: Sequence[Any], device: torch.device) -> list[int]:
    """The position of one output for each storage that the call made. Views of inputs must not be overwritten."""

    def storages(values: Sequence[Any]) -> dict[torch.UntypedStorage, int]:
        return {
            value.untyped_storage(): place
            for place, value in enumerate(values)
            if isinstance(value, Tensor) and value.device == device and value.layout == torch.strided
        }

    given = storages(args)
    return [place for storage, place in storages(outputs).items() if storage not in given]


def _end(stop_word: Tensor, outputs: Sequence[Tensor]) -> None:
    storages = ((output.untyped_storage(), output.dtype) for output in outputs)
    table = ((storage.data_ptr(), storage.nbytes(), _poison_of(dtype)) for storage, dtype in storages)
    words = pack(f"{2 + 3 * len(outputs)}Q", stop_word.data_ptr(), len(outputs), *chain.from_iterable(table))
    KERNEL.launch(stop_word.device.index, 1, words.ljust(8 * (2 + 3 * _OUTPUTS), b"\0"))
