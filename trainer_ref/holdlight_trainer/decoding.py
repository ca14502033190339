"""Sampling and scoring completions, computing what rows have in common only once."""

import inspect
from collections.abc import Collection, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, GenerationConfig
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from holdlight_trainer.stretch import Stretch, can_stretch

# Tokens between two recordings of a step on a GPU, when finished rows leave the batch.
STRETCH_TOKENS = 128

Tokens = tuple[int, ...]
Item = TypeVar("Item", bound=Hashable)


class Decoder:
    """Runs a Hugging Face causal model on rows of token ids."""

    def __init__(self, model: Any, stop_tokens: Collection[int], temperature: float) -> None:
        self._model = model
        self._stop_tokens = sorted(stop_tokens)
        self._stops = torch.tensor(self._stop_tokens, device=model.device)
        self._temperature = temperature
        self._accepted = inspect.signature(model.forward).parameters
        cache = DynamicCache(config=model.config)
        # A recurrent state is updated in place, so gradients cannot flow back through a shared one.
        self._can_share = (
            "past_key_values" in self._accepted
            and not model._is_stateful
            and {type(layer) for layer in cache.layers} <= {DynamicLayer, DynamicSlidingWindowLayer}
        )
        self.in_stretches = model.device.type == "cuda" and self._can_share and can_stretch(model, cache)

    @torch.no_grad()
    def sample(self, prompts: Sequence[Tokens], max_new_tokens: int) -> list[Tokens]:
        """One completion for each prompt, with its stop token if it reached one."""
        if not self._can_share:
            return self._generate(prompts, max_new_tokens)
        distinct, branch = self._distinct(prompts)
        ids, mask = self._pad(distinct, "left")
        logits, cache = self._forward(ids, mask, keep=1)
        completions = ids.new_zeros(len(prompts), max_new_tokens)
        completions[:, 0] = self._draw(logits[:, 0], branch)
        complete = self._complete_in_stretches if self.in_stretches else self._complete_by_branch
        complete(completions, branch, cache, mask)
        return [self._until_stop(row) for row in completions.tolist()]

    def _complete_by_branch(self, completions: Tensor, branch: Tensor, cache: Any, mask: Tensor) -> None:
        """Rows that have the same tokens so far are one branch, and the model sees each live branch once."""
        live, tokens = torch.arange(len(branch), device=mask.device), completions[:, 0]
        for position in range(1, completions.shape[1]):
            going = ~torch.isin(tokens, self._stops)
            if len(live := live[going]) == 0:
                return
            paths = torch.stack([branch, tokens], dim=1)[going]
            forks, branch = torch.unique(paths, dim=0, return_inverse=True)
            parents, ids = forks[:, 0], forks[:, 1:]
            if not parents.equal(torch.arange(len(mask), device=mask.device)):
                cache.reorder_cache(parents)
            mask = torch.cat([mask[parents], torch.ones_like(ids)], dim=1)
            logits, cache = self._forward(ids, mask, keep=1, cache=cache)
            completions[live, position] = tokens = self._draw(logits[:, 0], branch)

    def _complete_in_stretches(self, completions: Tensor, branch: Tensor, cache: Any, mask: Tensor) -> None:
        live, tokens = torch.arange(len(branch), device=mask.device), completions[:, 0]
        going = ~torch.isin(tokens, self._stops)
        for start in range(1, completions.shape[1], STRETCH_TOKENS):
            if not going.any():
                return
            live, tokens, parents, going = live[going], tokens[going], branch[going], going[going]
            branch, end = torch.arange(len(live), device=mask.device), start + STRETCH_TOKENS
            positions = range(start, min(end, completions.shape[1]))
            cache.reorder_cache(parents)
            stretch = Stretch(self._model, cache, mask[parents], len(positions))
            for position in positions:
                completions[live, position] = tokens = self._draw(stretch.logits_after(tokens), branch)
                going &= ~torch.isin(tokens, self._stops)
                if not going.any():
                    return
                if position == start and mask.is_cuda:
                    stretch.record()
            mask = stretch.mask

    def log_probs(self, prompts: Sequence[Tokens], completions: Sequence[Tokens]) -> tuple[Tensor, Tensor]:
        """The log-probability of each completion token, zero past its end, and the mask of real tokens."""
        pairs, pair_of_row = self._distinct(list(zip(prompts, completions, strict=True)))
        distinct, prompt_of_pair = self._distinct([prompt for prompt, _ in pairs])
        prompt_ids, prompt_mask = self._pad(distinct, "left")
        targets, target_mask = self._pad([completion for _, completion in pairs], "right")
        mask = torch.cat([prompt_mask[prompt_of_pair], target_mask[:, :-1]], dim=1)
        width = targets.shape[1]
        if self._can_share and width > 1:
            first, cache = self._forward(prompt_ids, prompt_mask, keep=1)
            cache.reorder_cache(prompt_of_pair)
            rest, _ = self._forward(targets[:, :-1], mask, keep=width - 1, cache=cache)
            scored = [self._score(first[prompt_of_pair], targets[:, :1]), self._score(rest, targets[:, 1:])]
        else:
            ids = torch.cat([prompt_ids[prompt_of_pair], targets[:, :-1]], dim=1)
            scored = [self._score(self._forward(ids, mask, keep=width)[0], targets)]
        return (torch.cat(scored, dim=1) * target_mask)[pair_of_row], target_mask[pair_of_row]

    def _forward(self, ids: Tensor, mask: Tensor, keep: int, cache: Any = None) -> tuple[Tensor, Any]:
        """Logits at the last `keep` of `ids`. The mask covers the cached tokens too."""
        optional = {
            "position_ids": (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -ids.shape[1] :],
            "past_key_values": cache,
            "logits_to_keep": keep,
        }
        accepted = {name: value for name, value in optional.items() if name in self._accepted}
        output = self._model(input_ids=ids, attention_mask=mask, use_cache=self._can_share, **accepted)
        return output.logits[:, -keep:], output.get("past_key_values")

    def _scaled(self, logits: Tensor) -> Tensor:
        return logits.float() if self._temperature == 1 else logits.float() / self._temperature

    def _score(self, logits: Tensor, targets: Tensor) -> Tensor:
        losses = cross_entropy(self._scaled(logits).flatten(0, 1), targets.flatten(), reduction="none")
        return -losses.view_as(targets)

    def _draw(self, logits: Tensor, branch: Tensor) -> Tensor:
        # One random number a row, where torch.multinomial draws one for every word of the vocabulary.
        cumulative = self._scaled(logits).softmax(dim=-1).cumsum(dim=-1)[branch]
        points = (1 - torch.rand_like(cumulative[:, -1:])) * cumulative[:, -1:]
        return torch.searchsorted(cumulative, points).flatten().clamp(max=logits.shape[-1] - 1)

    def _generate(self, prompts: Sequence[Tokens], max_new_tokens: int) -> list[Tokens]:
        ids, mask = self._pad(prompts, "left")
        plain_sampling = GenerationConfig(
            do_sample=True,
            temperature=self._temperature,
            top_k=0,
            top_p=1.0,
            min_p=0.0,
            repetition_penalty=1.0,
            max_new_tokens=max_new_tokens,
            eos_token_id=self._stop_tokens,
            pad_token_id=self._stop_tokens[0],
        )
        rows = self._model.generate(input_ids=ids, attention_mask=mask, generation_config=plain_sampling)
        return [self._until_stop(row) for row in rows[:, ids.shape[1] :].tolist()]

    def _until_stop(self, row: list[int]) -> Tokens:
        ends = (place + 1 for place, token in enumerate(row) if token in self._stop_tokens)
        return tuple(row[: next(ends, len(row))])

    def _pad(self, rows: Sequence[Tokens], side: str) -> tuple[Tensor, Tensor]:
        # The mask comes from lengths, never from a pad id, which a model may also emit or stop on.
        tensors = [torch.tensor(row) for row in rows]
        ids = pad_sequence(tensors, batch_first=True, padding_side=side)
        mask = pad_sequence([torch.ones_like(row) for row in tensors], batch_first=True, padding_side=side)
        return ids.to(self._model.device), mask.to(self._model.device)

    def _distinct(self, items: Sequence[Item]) -> tuple[list[Item], Tensor]:
        """The distinct items, and each item's place among them."""
        places: dict[Item, int] = {}
        index = [places.setdefault(item, len(places)) for item in items]
        return list(places), torch.tensor(index, device=self._model.device)
