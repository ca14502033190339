"""Batched decoding on transformers, for where vLLM is not installed."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain, islice, takewhile
from typing import Any

import torch
import transformers
from transformers.cache_utils import DynamicCache, DynamicLayer

from holdlight_sidecar.checkpoints.loading import ModelBuilder
from holdlight_sidecar.checkpoints.weights import Weights
from holdlight_sidecar.engines.interface import EngineSpec, Generated, Server, TokenRequest

BATCH_ROWS = 64
BATCH_TOKENS = 32_768


class TransformersModel:
    """The weights loaded last, as a torch `module` on `device`. Each load makes a new module."""

    def __init__(self, spec: EngineSpec, dtype: str) -> None:
        self.device = "cuda" if spec.settings.gpu else "cpu"
        self.module: Any = None
        self._dtype = getattr(torch, dtype)
        self._builder = ModelBuilder(spec.model_folder, spec.settings.trust_remote_code)
        # cuDNN plans its attention anew for every shape, and no two steps have the same.
        torch.backends.cuda.enable_cudnn_sdp(False)
        if spec.settings.gpu and spec.settings.gpu_memory_share:
            torch.cuda.set_per_process_memory_fraction(spec.settings.gpu_memory_share)
        self.load(spec.start)

    def load(self, weights: Weights) -> None:
        self.module = None  # first, so that two models are never in memory
        model = self._builder.build(weights, self._dtype, self.device)
        if self.device == "cpu":
            # The trainer may still write to the files that they are views of.
            for tensor in chain(model.parameters(), model.buffers()):
                tensor.data = tensor.data.clone()
        # An adapter is not merged, since in bfloat16 a merge rounds its updates.
        self.module = model.get_base_model() if weights.is_adapter else model


class TransformersDecoder:
    """It decodes one batch at a time. Requests that are added meanwhile wait for the next."""

    def __init__(self, spec: EngineSpec, dtype: str, tokenizer: Any) -> None:
        self.version: str = transformers.__version__
        self.server: Server | None = None
        self._tokenizer = tokenizer
        self._model = TransformersModel(spec, dtype)
        self._device = self._model.device
        self._waiting: dict[int, TokenRequest] = {}
        self._running: set[int] = set()
        self._steps: Iterator[list[Generated]] = iter(())

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def load(self, weights: Weights) -> list[str]:
        self._steps = iter(())  # frees the last batch's cache
        self._model.load(weights)
        return []

    def load_beside(self, adapter: Weights) -> int:
        return 0

    def add(self, requests: Sequence[TokenRequest]) -> None:
        self._waiting |= {request.key: request for request in requests}

    def abort(self, keys: Collection[int]) -> None:
        self._running.difference_update(keys)
        for key in keys:
            self._waiting.pop(key, None)

    def step(self) -> list[Generated]:
        if not self._running:
            batch = self._next_batch()
            self._running, self._steps = {request.key for request in batch}, self._decode(batch)
        finished = next(self._steps)
        self._running.difference_update(each.key for each in finished)
        return finished

    def _next_batch(self) -> list[TokenRequest]:
        keys: list[int] = []
        longest_prompt = longest_reply = 0
        for key, request in islice(self._waiting.items(), BATCH_ROWS):
            longest_prompt = max(longest_prompt, len(request.tokens))
            longest_reply = max(longest_reply, request.max_tokens)
            if keys and (len(keys) + 1) * (longest_prompt + longest_reply) > BATCH_TOKENS:
                break
            keys.append(key)
        return [self._waiting.pop(key) for key in keys]

    @torch.inference_mode()
    def _decode(self, batch: list[TokenRequest]) -> Iterator[list[Generated]]:
        """Yields what each step finishes, and drops finished and aborted rows before the next."""
        written: dict[int, list[int]] = {request.key: [] for request in batch}
        generators = {each.key: torch.Generator(self._device).manual_seed(each.seed) for each in batch}
        cache, tokens, mask = self._start([request.tokens for request in batch])
        while True:
            logits = self._forward(cache, tokens, mask)
            chosen = _choose(logits, batch, generators)
            finished = []
            for request, token in zip(batch, chosen.tolist(), strict=True):
                (so_far := written[request.key]).append(token)
                if token in request.stop_token_ids or self._reached_stop(so_far, request.sampling.stop):
                    finished.append(Generated(request.key, so_far, "stop"))
                elif len(so_far) == request.max_tokens:
                    finished.append(Generated(request.key, so_far, "length"))
            yield finished
            going = [row for row, request in enumerate(batch) if request.key in self._running]
            if len(going) < len(batch):
                rows = torch.tensor(going, device=self._device)
                cache.reorder_cache(rows)
                batch, chosen, mask = [batch[row] for row in going], chosen[rows], mask[rows]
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

    def _reached_stop(self, tokens: Sequence[int], stops: Sequence[str]) -> bool:
        if not stops:
            return False
        tail = self._tokenizer.decode(tokens[-4 * max(map(len, stops)) :])
        return any(stop in tail for stop in stops)


def _choose(
    logits: torch.Tensor, batch: Sequence[TokenRequest], generators: Mapping[int, torch.Generator]
) -> torch.Tensor:
    """The next token of each row. Rows that are sampled alike are done together."""
    alike = defaultdict(list)
    for row, request in enumerate(batch):
        if request.sampling.temperature:
            alike[request.sampling.temperature, request.sampling.top_p].append(row)
    chosen = logits.argmax(1)
    for (temperature, top_p), rows in alike.items():
        scaled = logits[rows] / temperature
        if top_p < 1:
            scaled = transformers.TopPLogitsWarper(top_p)(None, scaled)
        # A race of exponential clocks, one generator a row, so that a sample does not depend on its batch.
        clocks = [
            torch.empty_like(scaled[0]).exponential_(generator=generators[batch[row].key]) for row in rows
        ]
        chosen[rows] = (scaled.softmax(1) / torch.stack(clocks)).argmax(1)
    return chosen
