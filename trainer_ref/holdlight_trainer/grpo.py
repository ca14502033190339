"""One GRPO step: sample groups, score them, and move the policy towards the better completions."""

import random
import time
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import set_seed
from transformers.utils.logging import tqdm

from holdlight_trainer.data import Prompt, load_rows, rows_of_step
from holdlight_trainer.decoding import Tokens
from holdlight_trainer.errors import InputError
from holdlight_trainer.objective import group_advantages, token_losses, token_shares
from holdlight_trainer.policy import Policy
from holdlight_trainer.rewards import Rewards, Scores
from holdlight_trainer.settings import Settings


@dataclass
class Progress:
    """With the weights and the optimizer, all that the next step depends on."""

    step: int = 0
    rollbacks: int = 0
    optimizer_since: int = 0


@dataclass(frozen=True)
class Rollouts:
    """One row for each completion. A group's rows are adjacent."""

    prompts: list[Prompt]
    prompt_tokens: list[Tokens]
    texts: list[str]
    tokens: list[Tokens]
    truncated: Tensor
    scores: Scores


@dataclass
class MicroBatch:
    prompts: list[Tokens]
    completions: list[Tokens]
    advantages: Tensor
    token_shares: Tensor
    reference_log_probs: Tensor | None
    sampled_log_probs: Tensor | None = None


class Grpo:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.progress = Progress()
        set_seed(settings.seed)
        self.rows = load_rows(settings.data, settings.prompt_column, settings.split)
        self.rewards = Rewards(settings, self.rows[0])
        self.policy = Policy(settings)
        self.prompt_tokens = self._encode_prompts()
        self.reset_optimizer()

    def step(self) -> tuple[Rollouts, dict[str, float]]:
        started = time.perf_counter()
        self.progress.step += 1
        rollouts = self.roll_out()
        batches = self.micro_batches(rollouts)
        for _ in range(self.settings.updates_per_step):
            loss = sum(self.backward(batch) for batch in batches)
            grad_norm = self.update()
        return rollouts, {"loss": loss, "grad_norm": grad_norm, "seconds": time.perf_counter() - started}

    def roll_out(self) -> Rollouts:
        settings, step = self.settings, self.progress.step
        # Seeding each step afresh leaves no generator to save, and gives a rollback new samples.
        set_seed(random.Random(f"{settings.seed}/{self.progress.rollbacks}/{step}").getrandbits(32))
        chosen = rows_of_step(step, settings.prompts_per_step, len(self.rows), settings.seed)
        numbers = [number for number in chosen for _ in range(settings.group_size)]
        rows = [self.rows[number] for number in numbers]
        prompt_tokens = [self.prompt_tokens[number] for number in numbers]
        tokens = self.policy.sample(prompt_tokens)
        texts = [self.policy.decode(completion) for completion in tokens]
        truncated = torch.tensor([completion[-1] not in self.policy.stop_tokens for completion in tokens])
        scores = self.rewards(rows, texts, tokens, step)
        return Rollouts([row["prompt"] for row in rows], prompt_tokens, texts, tokens, truncated, scores)

    def micro_batches(self, rollouts: Rollouts) -> list[MicroBatch]:
        settings, device = self.settings, self.policy.device
        advantages = group_advantages(rollouts.scores.total, settings.group_size)
        lengths = torch.tensor([len(completion) for completion in rollouts.tokens])
        if settings.mask_truncated:
            lengths[rollouts.truncated] = 0
        shares = token_shares(lengths, settings.average)
        # Without a KL term, a completion with no advantage has no gradient and need not be run.
        useful = ((shares > 0) & ((advantages != 0) | bool(settings.kl))).nonzero().flatten().tolist()
        batches = []
        for start in range(0, len(useful), settings.micro_batch):
            rows = useful[start : start + settings.micro_batch]
            prompts = [rollouts.prompt_tokens[row] for row in rows]
            completions = [rollouts.tokens[row] for row in rows]
            reference = self.policy.reference_log_probs(prompts, completions) if settings.kl else None
            batches.append(
                MicroBatch(
                    prompts, completions, advantages[rows].to(device), shares[rows].to(device), reference
                )
            )
        return batches

    def backward(self, batch: MicroBatch) -> float:
        """Add this micro-batch's share to the gradient, and return its share of the loss."""
        log_probs, mask = self.policy.log_probs(batch.prompts, batch.completions)
        if batch.sampled_log_probs is None:  # No update yet: this is still the policy that sampled.
            batch.sampled_log_probs = log_probs.detach()
        losses = token_losses(
            log_probs,
            batch.sampled_log_probs,
            batch.reference_log_probs,
            batch.advantages,
            self.settings.clip,
            self.settings.kl,
        )
        loss = (losses * mask * batch.token_shares[:, None]).sum()
        torch.autograd.backward(loss)
        return loss.item()

    def update(self) -> float:
        """Apply the gradient, and return its norm before clipping."""
        (group,) = self.optimizer.param_groups
        norm = torch.nn.utils.clip_grad_norm_(group["params"], self.settings.max_grad_norm)
        if not norm.isfinite():
            raise InputError(
                f"step {self.progress.step}: the gradient is not finite; "
                "--resume with a lower --learning-rate or with --dtype float32"
            )
        group["lr"] = self.learning_rate()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm.item()

    def learning_rate(self) -> float:
        settings, progress = self.settings, self.progress
        warmth = min(1.0, (progress.step - progress.optimizer_since) / max(1, settings.warmup_steps))
        decay = 1 - (progress.step - 1) / settings.steps if settings.schedule == "linear" else 1.0
        return settings.learning_rate * warmth * decay

    def reset_optimizer(self) -> None:
        weights = self.policy.trainable.values()
        self.optimizer = torch.optim.AdamW(weights, weight_decay=self.settings.weight_decay, fused=True)
        self.progress.optimizer_since = self.progress.step

    def _encode_prompts(self) -> list[Tokens]:
        """All of them now, so that a bad prompt is refused at the start and not hours in."""
        encoded = []
        for number, row in enumerate(tqdm(self.rows, desc="Tokenizing", delay=2, leave=False), 1):
            try:
                encoded.append(self.policy.encode(row["prompt"]))
            except ValueError as error:
                raise InputError(f"{self.settings.data}, record {number}: {error}") from None
        return encoded
