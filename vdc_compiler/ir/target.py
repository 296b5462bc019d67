"""What the compiler knows about a GPU, and the fixed geometry of the machine that it builds on one."""

from dataclasses import dataclass, replace

from .errors import CompileError

COMPUTE_WARPS = 8
COMPUTE_THREADS = 32 * COMPUTE_WARPS
THREADS = COMPUTE_THREADS + 4 * 32  # the sequencer, the tiler, and the load and prefetch engines

PIECES = 8
"""A tile is eight pieces. They are the eight rows of an ldmatrix."""
PIECE_BYTES = 2048
LINE_BYTES = 128
"""A bulk copy is split at the lines of both its ends. Only a copy of whole lines reaches the memory's full speed."""
PITCH_BYTES = PIECE_BYTES + 16  # where pieces are not swizzled, they are padded against bank conflicts
SLOT_BYTES = PIECES * PITCH_BYTES
TENSOR_MAP_BYTES = 128
FAR_SHIFT = 34
"""A tensor map takes an address as two coordinates: its bits from this one on, and those below in units of 16 bytes."""
HELD_TILES = 2
"""The compute engine pops tiles in pairs: sixteen columns of a weight, or a block's keys and values."""
GEMV_WARP_BYTES = HELD_TILES * PIECES * PIECE_BYTES // COMPUTE_WARPS
"""What each warp takes of a pair of tiles, in a gemv."""
GEMV_FRAGMENT_BYTES = 512  # what one ldmatrix reads
MAX_SLOTS = 16

CONTROL_BYTES = 3840
"""Shared memory starts with barriers and decoded instructions. The arena follows, and then the ring."""

MAX_MMA_ROWS = 32
"""The rows of a matmul's input that one pass over the weight serves."""
MAX_WGMMA_ROWS = 64
MAX_LAUNCH_ROWS = MAX_WGMMA_ROWS
"""Up to this many rows, of requests times tokens, a model's weights are read once and it stays in one launch."""
MAX_WIDENED_BYTES = 512 << 20
"""With more rows, quantized weights are widened in memory: at most so much of them at once."""
SWIZZLE_BYTES = 1024  # the alignment of wgmma's operand in shared memory
MAX_PIECE_KEYS = 16
MAX_STEP_TOKENS = 16
"""The new tokens of a request in one decode step. With more, it is a prompt."""
MAX_HEAD_SIZE = 512
"""Of keys and of values, since a piece must hold two rows. Latent keys have two parts, each up to this size."""

MIN_ARCH = 80
"""For `cp.async`, barriers in shared memory, and bfloat16 on tensor cores."""


@dataclass(frozen=True)
class Pool:
    """Memory other than the GPU's own, which all SMs reach through one link."""

    name: str
    bytes_per_us: float
    latency_us: float
    measured: bool = False  # or else modelled


PCIE_5 = Pool("host", 47e3, 2.0, measured=True)
PCIE_4 = Pool("host", 23.5e3, 2.0)
COHERENT = Pool("host", 380e3, 1.0)  # 85% of NVLink-C2C's 450 GB/s one way
CXL = Pool("cxl", 25e3, 2.5)  # an expander of eight PCIe 5 lanes, behind the host
POOLS = (PCIE_5.name, CXL.name)


def has_high_bandwidth(memory_bytes_per_us: float, sms: int) -> bool:
    """Whether each SM's share of the bandwidth fills its ring before a hop is over."""
    return memory_bytes_per_us / sms > 30e3


def staging_bytes(pooled_bytes: int) -> int:
    """The GPU memory that a launch may take to stage that many bytes of pooled weights ahead of their use."""
    return min(pooled_bytes // 4, 128 << 20)


@dataclass(frozen=True)
class Target:
    name: str
    arch: int  # 90 for sm_90
    sms: int  # work is tiled for all of them, whatever the budget
    smem_bytes: int
    l2_bytes: int
    clock_mhz: int
    memory_bytes_per_us: float
    memory_latency_us: float = 0.9  # of a bulk copy that meets no queue
    pools: tuple[Pool, ...] = (PCIE_5, CXL)
    sm_budget: int | None = None
    also_arch: int | None = None  # if set, only instructions that this architecture has too are used
    high_bandwidth: bool = False  # stored, so that setting SMs aside for staging changes no sum's order
    swizzles: bool = True  # whether tensor maps are used where there are some
    elides_barriers: bool = True  # whether routines go without one between them where they can

    def within(self, sms: int | None, smem_bytes: int | None) -> "Target":
        """This GPU under the user's budgets."""
        for option, asked, limit in (("sms", sms, self.sms), ("smem", smem_bytes, self.smem_bytes)):
            if asked is not None and asked > limit:
                raise CompileError(f"{option}={asked} is more than {self.name} has. Ask for at most {limit}.")
        return replace(self, sm_budget=sms, smem_bytes=smem_bytes or self.smem_bytes)

    def limited_to(self, other: "Target") -> "Target":
        """This GPU, using only what the other has too."""
        sms, smem_bytes = min(self.sms, other.sms), min(self.smem_bytes, other.smem_bytes)
        limited = replace(self, name=f"{self.name} as {other.name}", sms=sms, smem_bytes=smem_bytes)
        return replace(limited, also_arch=other.arch, high_bandwidth=other.high_bandwidth)

    def pool(self, name: str) -> Pool:
        return next(pool for pool in self.pools if pool.name == name)

    @property
    def instruction_set(self) -> int:
        return min(self.arch, self.also_arch or self.arch)

    @property
    def has_bulk_copies(self) -> bool:
        return self.instruction_set >= 90

    @property
    def has_tensor_maps(self) -> bool:
        return self.has_bulk_copies and self.swizzles

    @property
    def has_wgmma(self) -> bool:
        return self.arch == (self.also_arch or self.arch) == 90

    @property
    def sm_bytes_per_us(self) -> float:
        """One SM's share of the memory's bandwidth, up to the 32 bytes a cycle that an SM can receive."""
        return min(self.memory_bytes_per_us / self.sms, 32.0 * self.clock_mhz)


TARGETS = {
    target.name: target
    for target in (
        Target("h100", 90, 132, 227 * 1024, 50 << 20, 1980, 3.1e6),
        Target("h200", 90, 132, 227 * 1024, 60 << 20, 1980, 4.4e6, high_bandwidth=True),
        Target("gh200", 90, 132, 227 * 1024, 60 << 20, 1980, 3.7e6, pools=(COHERENT, CXL)),
        Target("b200", 100, 148, 227 * 1024, 126 << 20, 1965, 7.1e6, high_bandwidth=True),
        Target("rtx6000pro", 120, 188, 99 * 1024, 128 << 20, 2600, 1.65e6),
        Target("a100", 80, 108, 163 * 1024, 40 << 20, 1410, 1.88e6, pools=(PCIE_4, CXL)),
        Target("rtx3090", 86, 82, 99 * 1024, 6 << 20, 1695, 0.86e6, pools=(PCIE_4, CXL)),
        Target("l40s", 89, 142, 99 * 1024, 96 << 20, 2520, 0.79e6, pools=(PCIE_4, CXL)),
        Target("tiny", 90, 3, 227 * 1024, 50 << 20, 1980, 3.1e6),
    )
}
"""The H100's memory speed is measured; the others are 92% of the data sheet's. `tiny` is made up, for the simulator."""
