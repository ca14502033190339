"""Decoding steps of one fixed shape, which a GPU records once and replays.

Launching a step's kernels one by one from Python takes several times longer than running them.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import DynamicLayer


class Stretch:
    """Up to `room` more tokens for each row of `cache`. The mask covers the tokens in it."""

    def __init__(self, model: Any, cache: Any, mask: Tensor, room: int) -> None:
        self._model, self._cache = model, cache
        self._slot = mask.new_full((1,), mask.shape[1])
        self.mask = pad(mask, (0, room))
        self._tokens = torch.zeros_like(mask[:, :1])
        for number, layer in enumerate(cache.layers):
            cache.layers[number] = _FixedLayer(layer, room, self._slot)
        self._graph: torch.cuda.CUDAGraph | None = None

    def logits_after(self, tokens: Tensor) -> Tensor:
        self._tokens.copy_(tokens[:, None])
        self.mask.index_fill_(1, self._slot, 1)
        if self._graph:
            self._graph.replay()
        else:
            self._logits = self._forward()
        self._slot += 1
        return self._logits

    def record(self) -> None:
        """Call it after a step, which has set up whatever the kernels set up on first use."""
        self._graph = torch.cuda.CUDAGraph()
        # The client's threads go on meanwhile.
        with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
            self._logits = self._forward()

    def _forward(self) -> Tensor:
        # With four dimensions, transformers takes the mask as it is and does not look into it.
        bias = self.mask[:, None, None].to(self._model.dtype).log()
        logits: Tensor = self._model(
            input_ids=self._tokens,
            attention_mask=bias,
            position_ids=self.mask.sum(dim=1, keepdim=True) - 1,
            past_key_values=self._cache,
            use_cache=True,
        ).logits
        return logits[:, 0]


class _FixedLayer(DynamicLayer):  # type: ignore[misc]
    """Keys and values that are written in place, at `slot`."""

    def __init__(self, layer: Any, room: int, slot: Tensor) -> None:
        self.__dict__ |= vars(layer)
        self.keys, self.values = (pad(states, (0, 0, 0, room)) for states in (layer.keys, layer.values))
        self._slot = slot

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        for kept, states in ((self.keys, keys), (self.values, values)):
            kept.index_copy_(2, self._slot, states.to(kept.dtype))
        return self.keys, self.values


def can_stretch(model: Any, cache: Any) -> bool:
    """Every layer sees all earlier tokens, and nothing in a step depends on its values."""
    config = model.config.get_text_config()
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    return (
        all(type(layer) is DynamicLayer for layer in cache.layers)
        and model._can_compile_fullgraph
        and rope in ("default", "linear", "llama3", "yarn")
        and not any(".experts." in name for name, _ in model.named_parameters())
    )
