"""`vdc bench --offload`: a step with some weights in host memory, beside the link's floor and accelerate's offload."""

from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from ...offloading import cheapest_first, offload, tables_of
from ...runtime.floor import read_once
from ...runtime.pools import in_pool
from ..errors import UsageError
from ..gate import summary
from ..models import twin
from ..static_step import forward
from ..workloads import ForcedDecode
from .case import Case, OffloadAmount
from .decoder import Decoder, in_one_launch, random_model
from .results import Comparison
from .timing import finish, timed_ms

_SAMPLE_BYTES = 1 << 29  # moved to measure the link's speed


def _offloaded(model: Any, amount: OffloadAmount) -> int:
    """Moves weights to host memory, and returns the bytes that each step then streams from there."""
    tables, names = tables_of(model), {weight: name for name, weight in model.named_parameters()}
    chosen, wanted = [], amount.fraction * sum(weight.nbytes for weight in names)
    for weight in (weight for weight in cheapest_first(model) if weight not in tables):
        if wanted > 0:
            chosen.append(names[weight])
        wanted -= weight.nbytes
    try:
        moved = map(model.get_parameter, offload(model, chosen, budget=amount.budget_bytes))
    except ValueError as error:
        raise UsageError(str(error)) from None
    return sum(weight.nbytes for weight in moved if weight not in tables)


def _link_bytes_per_ms() -> float:
    """The speed of a kernel that only reads, or of the copy engine if that is higher."""
    on_gpu = torch.empty(_SAMPLE_BYTES, dtype=torch.uint8, device="cuda")
    pooled, pinned = in_pool(on_gpu, "host", on_gpu.device), torch.empty(_SAMPLE_BYTES, dtype=torch.uint8).pin_memory()
    ways = partial(read_once, pooled), partial(on_gpu.copy_, pinned, non_blocking=True)
    return _SAMPLE_BYTES / min(timed_ms(way)[1] for way in ways * 4)


def _by_accelerate(model: Any, budget_bytes: float) -> Any:
    from accelerate import dispatch_model, infer_auto_device_map
    from accelerate.utils import extract_submodules_state_dict

    memory = {torch.cuda.current_device(): int(budget_bytes), "cpu": 1 << 50}
    places = infer_auto_device_map(model, memory, no_split_module_classes=list(model._no_split_modules or ()))
    moved = extract_submodules_state_dict(model.state_dict(), [name for name in places if places[name] == "cpu"])
    return dispatch_model(twin(model), places, state_dict={name: weight.cpu() for name, weight in moved.items()})


@torch.no_grad()
def measure_offloaded(case: Case, all_compiled: Any, gpu_lock: Any, amount: OffloadAmount) -> Comparison:
    all_compiled.wait()
    with gpu_lock:  # for compiling too, because the model changes between timings and all cases share one link
        decoder, ours = Decoder.prefilled(case, model := random_model(case)), in_one_launch()
        ms = {"all in HBM": decoder.device_ms(decoder.warmed(ours)[0])}
        if amount.budget_bytes and find_spec("accelerate"):
            theirs, _ = decoder.with_model(_by_accelerate(decoder.model, amount.budget_bytes)).warmed(forward)
            ms["accelerate"] = min(timed_ms(theirs)[1] for _ in range(3))
            del theirs
        ms["link's floor"] = _offloaded(model, amount) / _link_bytes_per_ms()
        ms["offloaded"] = decoder.device_ms(decoder.warmed(ours)[0])
        verdicts = ForcedDecode(case.batch, case.prompt, case.capacity).judge(model, ours)
        finish()
        decoder.release()
    return Comparison(case, ms, *summary(verdicts))
