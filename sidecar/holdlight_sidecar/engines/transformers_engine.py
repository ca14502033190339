"""The embedded engine: batched decoding on transformers, for where vLLM is not installed."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

import torch
import transformers
from transformers.cache_utils import DynamicCache, DynamicLayer

from holdlight_sidecar.checkpoints.weights import Weights
from holdlight_sidecar.engines.interface import EngineSpec, Generated, Request
from holdlight_sidecar.engines.transformers_model import TransformersModel

BATCH_ROWS = 64
BATCH_TOKENS = 32_768


class TransformersEngine:
    def __init__(self, spec: EngineSpec, dtype: str, tokenizer: Any) -> None:
        self.version: str = transformers.__version__
        self._settings, self._tokenizer = spec.settings, tokenizer
        self._model = TransformersModel(spec, dtype)
        self._device = self._model.device
        ends = self._model.module.generation_config.eos_token_id
        self._ends = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}

    def load(self, weights: Weights) -> None:
        self._model.load(weights)

    def generate(self, requests: Sequence[Request]) -> Iterator[list[Generated]]:
        # Longest first: rows of like length pad least, and a lack of memory shows at once.
        waiting = sorted(range(len(requests)), key=lambda index: -len(requests[index].tokens))
        while waiting:
            longest = requests[waiting[0]]
            rows = max(1, min(BATCH_ROWS, BATCH_TOKENS // (len(longest.tokens) + longest.max_tokens)))
            yield from self._decode({index: requests[index] for index in waiting[:rows]})
            waiting = waiting[rows:]

    @torch.inference_mode()
    def _decode(self, batch: dict[int, Request]) -> Iterator[list[Generated]]:
        active = list(batch)
        written: dict[int, list[int]] = {index: [] for index in active}
        draws = {index: torch.Generator(self._device).manual_seed(batch[index].seed) for index in active}
        cache, tokens, mask = self._start([batch[index].tokens for index in active])
        while True:
            logits = self._forward(cache, tokens, mask)
            chosen = self._choose(logits, [draws[index] for index in active])
            finished, going = [], []
            for row, (index, token) in enumerate(zip(active, chosen.tolist(), strict=True)):
                written[index].append(token)
                if token in self._ends or self._reached_stop(written[index]):
                    finished.append(Generated(index, written[index], "stop"))
                elif len(written[index]) == batch[index].max_tokens:
                    finished.append(Generated(index, written[index], "length"))
                else:
                    going.append(row)
            yield finished
            if not going:
                return
            if finished:
                rows = torch.tensor(going, device=self._device)
                cache.reorder_cache(rows)
                active, chosen, mask = [active[row] for row in going], chosen[rows], mask[rows]
            tokens, mask = chosen[:, None], torch.nn.functional.pad(mask, (0, 1), value=1)

    def _start(self, prompts: Sequence[Sequence[int]]) -> tuple[Any, torch.Tensor, torch.Tensor]:
        """A cache of the prefix that all rows share, the rest of each prompt, and the mask over both."""
        cache = DynamicCache(config=self._model.module.config)
        shared = 0
        # Padding comes after the prefix, where it would use up a sliding window or enter a recurrent state.
        if all(type(layer) is DynamicLayer for layer in cache.layers):
            columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
            shared = len(list(takewhile(lambda column: len(set(column)) == 1, columns)))
        if shared:
            prefix = torch.tensor([prompts[0][:shared]], device=self._device)
            self._forward(cache, prefix, torch.ones_like(prefix))
            cache.reorder_cache(torch.zeros(len(prompts), dtype=torch.long, device=self._device))
        pads = [max(map(len, prompts)) - len(prompt) for prompt in prompts]
        tokens = [[0] * pad + list(prompt[shared:]) for pad, prompt in zip(pads, prompts, strict=True)]
        mask = [
            [1] * shared + [0] * pad + [1] * (len(row) - pad) for pad, row in zip(pads, tokens, strict=True)
        ]
        return cache, torch.tensor(tokens, device=self._device), torch.tensor(mask, device=self._device)

    def _forward(self, cache: Any, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        output = self._model.module(
            input_ids=tokens,
            attention_mask=mask,
            position_ids=positions,
            past_key_values=cache,
            use_cache=True,
            logits_to_keep=1,
        )
        logits: torch.Tensor = output.logits[:, -1].float()
        return logits

    def _choose(self, logits: torch.Tensor, draws: Sequence[torch.Generator]) -> torch.Tensor:
        if not self._settings.temperature:
            return logits.argmax(1)
        logits = logits / self._settings.temperature
        if self._settings.top_p < 1:
            logits = transformers.TopPLogitsWarper(self._settings.top_p)(None, logits)
        # A race of exponential clocks, one generator a row, so that a sample does not depend on its batch.
        clocks = [torch.empty_like(logits[0]).exponential_(generator=generator) for generator in draws]
        return (logits.softmax(1) / torch.stack(clocks)).argmax(1)

    def _reached_stop(self, tokens: Sequence[int]) -> bool:
        if not self._settings.stop:
            return False
        tail = self._tokenizer.decode(tokens[-4 * max(map(len, self._settings.stop)) :])
        return any(stop in tail for stop in self._settings.stop)
