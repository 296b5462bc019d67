"""The decode loop. Steps are queued ahead, and the host only watches their tokens go by."""

from collections import deque
from collections.abc import Callable, Generator
from typing import Protocol

import torch
from torch import Tensor

from ..ir.errors import LaunchError
from ..runtime.faults import raise_pending_fault
from .sampler import KEPT_CHOICES, Sampler, Status
from .states import VERSIONS

_QUEUED_STEPS = VERSIONS - 1  # The host waits for the first. After an end token the others are wasted.


class Stepper(Protocol):
    @property
    def can_run_ahead(self) -> bool:
        """Whether a step that is queued after the last token is harmless."""

    def step(self, sampler: Sampler) -> Tensor:
        """Queues the model's step on the sampler's token, and the sampler's choice. Returns the logits."""

    def discount(self, steps: int) -> None:
        """The last steps have only repeated the one before them."""


def generate_tokens(
    stepper: Stepper, sampler: Sampler, logits: Tensor, max_tokens: int
) -> Generator[Tensor, None, None]:
    """Each step's tokens, on the CPU, until every request has ended. `logits` are the prompt's.

    Close the generator to stop early. The random numbers of steps whose tokens were not yielded are given back.
    """
    copy_stream = torch.cuda.Stream(logits.device) if logits.is_cuda else None
    queued, draws, yielded = deque[Callable[[], Tensor]](), _Draws(sampler), 0

    def watch_choice() -> None:
        queued.append(_read_later(sampler.choices[(yielded + len(queued)) % KEPT_CHOICES], copy_stream))

    try:
        draws.draw()
        sampler.choose(logits)
        watch_choice()
        while queued:
            tokens, status = queued.popleft()()
            if Status.UNDECIDED in (statuses := status.tolist()):
                stepper.discount(len(queued))
                queued.clear()  # those steps have repeated this one, so the newest logits are its own
                draws.give_back()
                draws.draw()
                sampler.decide(logits)
                watch_choice()
                continue
            if Status.NO_DISTRIBUTION in statuses:
                raise LaunchError("A token cannot be drawn: its scores hold NaN or infinity, or every token is banned.")
            yielded += 1
            draws.keep_oldest()
            yield tokens
            if Status.RUNNING not in statuses:
                return
            while yielded + len(queued) < max_tokens and len(queued) < (_QUEUED_STEPS if stepper.can_run_ahead else 1):
                draws.draw()
                logits = stepper.step(sampler)
                watch_choice()
    finally:
        draws.give_back()


def _read_later(tensor: Tensor, copy_stream: torch.cuda.Stream | None) -> Callable[[], Tensor]:
    """Reads what the tensor holds after the work that is now queued, and delays nothing that is queued later."""
    if copy_stream is None:
        return tensor.clone
    written = torch.cuda.current_stream(tensor.device).record_event()

    def read() -> Tensor:
        copy_stream.wait_event(written)
        with copy_stream:
            values = tensor.cpu()
        raise_pending_fault()
        return values

    return read


class _Draws:
    """Draws the sampler's noise, and can undo the draws of steps that turn out to be wasted.

    So after the loop the random generator is where `generate` would have left it.
    """

    def __init__(self, sampler: Sampler) -> None:
        device, self._sampler = sampler.choices.device, sampler
        is_cuda = device.type == "cuda"
        self._generator = torch.cuda.default_generators[device.index] if is_cuda else torch.default_generator
        self._pending = deque[tuple[Tensor, Tensor]]()  # the generator's state before and after each draw

    def draw(self) -> None:
        if self._sampler.noise.numel():
            before = self._generator.get_state()
            self._sampler.noise.exponential_()
            self._pending.append((before, self._generator.get_state()))

    def keep_oldest(self) -> None:
        if self._pending:
            self._pending.popleft()

    def give_back(self) -> None:
        """Undoes the pending draws, newest first. It stops at another's draw, whose numbers must not come twice."""
        while self._pending and torch.equal(self._pending[-1][1], self._generator.get_state()):
            self._generator.set_state(self._pending.pop()[0])
        self._pending.clear()
