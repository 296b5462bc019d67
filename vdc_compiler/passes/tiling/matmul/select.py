"""The one selector of matmuls. It estimates every possible instruction and split of K, and takes the quickest."""

from dataclasses import dataclass, replace
from math import inf

from ....ir.expr.index import ceil_div
from ....ir.stages import Branch, Instruction, MatmulStage
from ....ir.target import Target
from ....ir.timing import ELEMENTS_PER_US, HOP_US, L2_BYTES_PER_CYCLE, L2_READ_US, QUEUE_US
from .gemv import GemvTiling
from .mma import MmaTiling
from .strip_mma import StripMmaTiling
from .tiling import MatmulTiling
from .wgmma import WgmmaTiling
from .widening_wgmma import WideningWgmmaTiling

TILINGS: dict[Instruction, type[MatmulTiling]] = {
    "mma": MmaTiling,
    "gemv": GemvTiling,
    "wgmma": WgmmaTiling,
    "widening wgmma": WideningWgmmaTiling,
    "strip mma": StripMmaTiling,
}
"""Of equal estimates, the first wins."""

_K_SPLITS = (1, 2, 4, 8)
_WAVE_US = 1.5  # until a work item's first input is there
_SPLIT_K_US = 6.5  # for the further hop, and the stage that adds up the splits
_PER_SPLIT_US = 0.05  # for each further read in that stage
_STAGE_US = 2 * (HOP_US + QUEUE_US + L2_READ_US)  # what a further stage before the matmul delays it by
_NORM_PASSES = 5  # over its elements: to fetch them and its weight, to reduce, to scale, and to store


@dataclass(frozen=True)
class Selection:
    stage: MatmulStage  # with its instruction and its splits
    streams_input: bool  # if so, the input must lie in memory, in aligned rows
    repeats_reductions: bool  # whether every SM computes the input's norm, or else a stage before does so once
    max_operations: float  # for each element of the input, above which a stage before should compute it once
    takes_whole_rows: bool  # whether a work item computes all of an input row in one loop


def select(stage: MatmulStage, target: Target) -> Selection:
    candidates = (
        tiling(replace(stage, instruction=instruction, k_splits=splits), target)
        for instruction, tiling in TILINGS.items()
        if tiling.takes_transposed == stage.weights[0].is_transposed
        for splits in _K_SPLITS
    )
    best = min((tiling for tiling in candidates if tiling.is_possible()), key=estimate_us)
    pass_us = best.rows * stage.x.shape[1] / ELEMENTS_PER_US
    repeats_reductions = _NORM_PASSES * pass_us <= HOP_US
    max_operations = inf if repeats_reductions else max(_STAGE_US / pass_us, _NORM_PASSES)
    is_whole = best.chunks == best.stage.k_splits == 1
    return Selection(best.stage, best.streams_input, repeats_reductions, max_operations, is_whole)


def estimate_us(tiling: MatmulTiling) -> float:
    """From when the ring starts to fill until the results are stored.

    A work item is bound by the memory, by its path from L2, or by its own computing. The first two get a head start,
    because the ring fills during the hop before the stage.
    """
    stage, target = tiling.stage, tiling.target
    l2_bytes_per_us = L2_BYTES_PER_CYCLE * target.clock_mhz
    hop_us = HOP_US + QUEUE_US + L2_READ_US
    items = tiling.work_items(tiling.item_columns)
    waves = ceil_div(items, target.sms)

    def branch_us(branch: Branch, columns: int) -> float:
        weight_bytes = len(branch.weights) * columns * tiling.format.bytes_of(tiling.depth)
        memory_us = weight_bytes / target.sm_bytes_per_us / tiling.memory_share
        l2_us = (weight_bytes + tiling.input_bytes(branch)) / l2_bytes_per_us / tiling.memory_share
        split_bytes = 2 * 4 * len(branch.weights) * tiling.rows * columns * (stage.k_splits > 1)  # stored, then read
        # Beside a streamed input the weights flow on from wave to wave, and a short last one has the memory to itself.
        flows_on = tiling.streams_input and waves > 1
        stream_us = _WAVE_US + items / target.sms * memory_us if flows_on else waves * (_WAVE_US + memory_us)
        work_us = waves * (_WAVE_US + max(l2_us, hop_us + tiling.compute_us(branch, columns)))
        return max(stream_us, work_us) + waves * split_bytes / l2_bytes_per_us

    slowest_us = max(map(branch_us, stage.branches, tiling.item_columns))
    return slowest_us + (_SPLIT_K_US + _PER_SPLIT_US * stage.k_splits) * (stage.k_splits > 1)
