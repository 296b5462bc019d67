"""The load engine's routines: they stream a weight, or the live rows of a KV cache, through the ring."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from ..expr.index import Var
from ..expr.scalar import Buffer, Layout, buffers
from ..expr.size import Extent
from ..expr.view import Strided
from ..graph import Pages
from ..instructions import Opcode
from ..target import LINE_BYTES, Pool
from ..tiles import STRIP_STEP, Box, KvTiling, StripTiling, WeightTiling
from ..timing import SECTOR_COPY_SHARE, SHORT_COPY_SHARE
from ..weight import WeightIndex
from .base import Access, Effects, Estimate, LoadRoutine


def _units(elements: Extent, source: Strided) -> Extent:
    """Descriptors count in units of 16 bytes."""
    return elements * source.buffer.dtype.itemsize // 16


@dataclass(frozen=True)
class WeightLoad(LoadRoutine, abstract=True):
    tiling: WeightTiling | StripTiling
    weight: Strided  # a matrix, whose rows are dense
    index: WeightIndex | None = None  # the address is then known only at run time
    pool: Pool | None = None  # where the weight lies, if not in the GPU's memory

    def declare_effects(self) -> Effects:
        weight = self.weight
        if self.index:
            return Effects((Access(weight.buffer), Access(self.index.matrices)), tiling=self.tiling)
        span = Layout(weight.shape, weight.strides, weight.buffer.dtype).span
        return Effects((Access(weight.buffer, Var("element", span) + weight.offset),), tiling=self.tiling)

    @property
    @abstractmethod
    def boxes(self) -> Mapping[str, Box]:
        """By the fields of the descriptor that number them."""

    @property
    def _stride_bytes(self) -> int:
        return 16 * _units(self.weight.strides[0], self.weight)

    def _duration_us(self, estimate: Estimate, memory_share: float) -> float:
        item_bytes = self.loaded_bytes(estimate.work_items) / len(estimate.work_items)
        return item_bytes / (estimate.target.sm_bytes_per_us * memory_share)

    def _source(self) -> str:
        text = f", from the matrix that {self.index.matrices} selects" if self.index else ""
        return text + (f", from the {self.pool.name} pool" if self.pool else "")

    def _place(self, word: Callable[[Extent], int]) -> dict[str, int]:
        weight = self.weight
        return {
            "start": word(_units(weight.offset, weight)),
            "matrix_stride": word(_units(self.index.stride if self.index else 0, weight)),
            "row_stride": word(_units(weight.strides[0], weight)),
        }


@dataclass(frozen=True)
class LoadWeights(WeightLoad):
    """Of a weight `[columns, stored elements]`."""

    tiling: WeightTiling

    def loaded_bytes(self, work_items: range, full: bool = True) -> int:
        return self.tiling.total_columns(work_items) * self.tiling.depth_bytes

    @property
    def boxes(self) -> Mapping[str, Box]:
        if not self.tiling.swizzled:
            return {}
        counts = self.tiling.tile_columns, self.tiling.piece_lines
        return {"box": Box(LINE_BYTES, LINE_BYTES, counts, (self._stride_bytes, LINE_BYTES))}

    def duration_us(self, estimate: Estimate) -> float:
        return self._duration_us(estimate, 1)

    def describe(self) -> str:
        tiling = self.tiling
        return f"{tiling.item_columns} rows of {self.weight.buffer}, {tiling.depth_bytes} bytes each{self._source()}"

    def descriptor(self, word: Callable[[Extent], int]) -> Mapping[str, Any]:
        sizes = {name: size for name, size in asdict(self.tiling).items() if name != "swizzled"}
        return {"opcode": Opcode.LOAD_WEIGHTS, **sizes, **self._place(word)}


@dataclass(frozen=True)
class LoadStrip(WeightLoad):
    """Of a weight `[depth, columns]`. Where its tiles are not boxes, whole warps copy their short rows."""

    tiling: StripTiling

    def loaded_bytes(self, work_items: range, full: bool = True) -> int:
        return 2 * self.tiling.total_columns(work_items) * self.tiling.depth

    @property
    def boxes(self) -> Mapping[str, Box]:
        """The last strip of a matrix may be narrower than the others."""
        if not (tiling := self.tiling).boxed:
            return {}
        counts = STRIP_STEP, tiling.tile_rows // STRIP_STEP
        strides = self._stride_bytes, STRIP_STEP * self._stride_bytes
        return {
            field: Box(2 * len(tiling.columns_of(item)), tiling.pitch_bytes, counts, strides)
            for field, item in (("box", 0), ("last_box", -1))
        }

    def needs_two_loaders(self, rings_bytes: int) -> bool:
        return not self.tiling.boxed

    def duration_us(self, estimate: Estimate) -> float:
        warps_share = SHORT_COPY_SHARE if self.tiling.item_columns > STRIP_STEP else SECTOR_COPY_SHARE
        return self._duration_us(estimate, 1 if self.tiling.boxed else warps_share)

    def describe(self) -> str:
        tiling = self.tiling
        return f"{tiling.item_columns} columns of {self.weight.buffer}, in {tiling.depth} rows{self._source()}"

    def descriptor(self, word: Callable[[Extent], int]) -> Mapping[str, Any]:
        names = "columns", "item_columns", "depth", "tile_rows", "pitch_bytes"
        sizes = {name: getattr(self.tiling, name) for name in names}
        return {"opcode": Opcode.LOAD_STRIP, **sizes, **self._place(word)}


@dataclass(frozen=True)
class LoadKeys(LoadRoutine):
    """Streams one KV split of one head: a block of keys, that block's values, and so on."""

    tiling: KvTiling
    key: Strided
    value: Strided
    splits: Buffer  # the table of KV splits, which gives the trip count at run time
    pages: Pages | None

    @property
    def _gathers(self) -> bool:
        return self.pages is not None and not self.tiling.in_one_page

    def declare_effects(self) -> Effects:
        page_table = buffers(self.pages.starts.element) if self.pages else []
        sources = self.key.buffer, self.value.buffer, self.splits, *page_table
        return Effects(tuple(map(Access, sources)), tiling=self.tiling)

    def loaded_bytes(self, work_items: range, full: bool = True) -> int:
        live = self.tiling.live_keys(full)
        return sum(len(self.tiling.keys_of(item, live)) for item in work_items) * sum(self.tiling.row_bytes)

    def needs_two_loaders(self, rings_bytes: int) -> bool:
        """Gathering rows one by one is quick enough while the rings can hold them all in advance."""
        tiling = self.tiling
        cache_bytes = tiling.requests * tiling.items_per_split * tiling.keys * sum(tiling.row_bytes)
        return self._gathers and cache_bytes > rings_bytes

    def duration_us(self, estimate: Estimate) -> float:
        item_bytes = self.loaded_bytes(estimate.work_items, estimate.full) / len(estimate.work_items)
        return item_bytes / estimate.target.sm_bytes_per_us

    def describe(self) -> str:
        paged = f", from the pages that {buffers(self.pages.starts.element)[0]} lists" if self.pages else ""
        return f"the rows of {self.key.buffer} and {self.value.buffer} that {self.splits} gives it{paged}"

    def descriptor(self, word: Callable[[Extent], int]) -> Mapping[str, Any]:
        tiling, sources = self.tiling, (self.key, self.value)
        fields: dict[str, Any] = {"opcode": Opcode.LOAD_KEYS}
        fields |= {name: getattr(tiling, name) for name in ("heads", "row_blocks", "row_bytes", "piece_keys")}
        if pages := self.pages:
            fields |= {"pages": word(pages.starts.shape[1]), "page_keys": pages.keys, "gathers": self._gathers}
            fields |= {"key_stride": word(_units(self.key.strides[2], self.key))}
        return fields | {
            "starts": [word(_units(source.offset, source)) for source in sources],
            "request_strides": [word(_units(source.strides[0], source)) for source in sources],
            "head_strides": [word(_units(source.strides[1], source)) for source in sources],
        }
