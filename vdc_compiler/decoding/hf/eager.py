"""The model's step as `generate` takes it, and the proof of a compiled step against that."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..compiled import WHILE_NOTHING_IS_TRACED
from .inputs import cache_name

_TOLERANCE = 3  # Times the root of the type's epsilon: 27% in bfloat16, 0.1% in float32. Rounding stays far below it.


class EagerStep:
    """Runs the model's own forward, on the cache that `generate` holds."""

    def __init__(self, model: Any, prompt: Tensor, kwargs: dict[str, Any]) -> None:
        """`kwargs` are `generate`'s arguments for the model, after the prompt."""
        self._model, self._ids, self.kwargs = model, prompt, kwargs

    def __call__(self, token: Tensor) -> Tensor:
        self._ids = torch.cat([self._ids, token.to(self._ids.device)], dim=1)
        outputs = self._forward(self._ids, self.kwargs)
        self._advance(outputs)
        return outputs.logits[:, -1:]

    def over(self, cache: Any, token: Tensor) -> Tensor:
        """The next step's logits, over another cache. It does not count as a step."""
        ids = torch.cat([self._ids, token.to(self._ids.device)], dim=1)
        return self._forward(ids, self.kwargs | {cache_name(self.kwargs) or "": cache}).logits[:, -1:]

    def _forward(self, ids: Tensor, kwargs: dict[str, Any]) -> Any:
        inputs = self._model.prepare_inputs_for_generation(ids, next_sequence_length=1, **kwargs)
        with WHILE_NOTHING_IS_TRACED:
            return self._model(**inputs, return_dict=True)

    def skip_to(self, length: int) -> None:
        """Passes over steps whose rows are in the cache already. The model never looks at their tokens again."""
        for _ in range(length - self._ids.shape[1]):
            self._advance({})
        self._ids = pad(self._ids, (0, length - self._ids.shape[1]))

    def _advance(self, outputs: Any) -> None:
        is_encoder_decoder = self._model.config.is_encoder_decoder
        self.kwargs = self._model._update_model_kwargs_for_generation(outputs, self.kwargs, is_encoder_decoder)


def agree(logits: Tensor, expected: Tensor, model_dtype: torch.dtype) -> bool:
    """Whether two steps differ by rounding alone. It finds a step that computes something else, not a small error."""
    if logits.shape != expected.shape or not torch.equal(finite := expected.isfinite(), logits.isfinite()):
        return False
    dtypes, device = [model_dtype, expected.dtype, torch.float32], expected.device.type
    if torch.is_autocast_enabled(device):
        dtypes.append(torch.get_autocast_dtype(device))
    if device == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtypes.append(torch.float16)  # it has as many digits as TF32
    tolerance = _TOLERANCE * max(torch.finfo(dtype).eps for dtype in dtypes) ** 0.5
    logits, expected = (values.double().masked_fill(~finite, 0) for values in (logits, expected))
    return bool((logits - expected).norm() <= tolerance * expected.norm())
