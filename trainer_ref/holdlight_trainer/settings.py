"""Every setting of a training run. Flags and keys of the TOML file are these fields' names."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

# Runs whose configs differ are never pooled, and these settings may differ between seeds of one method.
NOT_THE_METHOD = {"device", "micro_batch", "keep", "save_optimizer", "sidecar", "verdict_timeout"}


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    model: str = Field(description="Hugging Face name or folder of the starting model")
    data: str = Field(description="JSONL, JSON, CSV, TSV or Parquet file, or a Hugging Face dataset")
    reward: list[str] = Field(min_length=1, description="functions, as module:name or file.py:name")
    out: Path = Field(description="folder for checkpoints")
    reward_weights: list[float] | None = Field(None, description="one for each function; 1 if left out")
    prompt_column: str = Field("prompt", description="column with the text or the chat messages")
    split: str = Field("train", description="split of a Hugging Face dataset")
    seed: int = Field(0, ge=0, lt=2**32, description="drives every shuffle and sample")

    steps: int = Field(100, ge=1, description="batches to sample and learn from")
    prompts_per_step: int = Field(8, ge=1, description="groups in a batch")
    group_size: int = Field(8, ge=2, description="completions sampled for each prompt")
    max_new_tokens: int = Field(256, ge=1, description="longest completion")
    temperature: float = Field(1.0, gt=0, description="sampling temperature")
    micro_batch: int = Field(16, ge=1, description="completions in one backward pass; gradients add up")

    learning_rate: float = Field(1e-6, ge=0, description="AdamW's peak learning rate")
    schedule: Literal["constant", "linear"] = Field("constant", description="linear falls to zero")
    warmup_steps: int = Field(0, ge=0, description="steps to reach the peak, also after a rollback")
    weight_decay: float = Field(0.0, ge=0, description="AdamW's weight decay")
    max_grad_norm: float = Field(1.0, gt=0, description="longer gradients are scaled down to this")
    updates_per_step: int = Field(1, ge=1, description="optimizer updates on each batch")
    clip: float = Field(0.2, gt=0, lt=1, description="how far the probability ratio may move from 1")
    kl: float = Field(0.0, ge=0, description="weight of the KL penalty towards the starting model")
    average: Literal["token", "completion"] = Field("token", description="what counts equally in the loss")
    mask_truncated: bool = Field(False, description="leave completions that were cut off out of the loss")

    lora_rank: int = Field(0, ge=0, description="train a LoRA adapter of this rank; 0 trains all weights")
    lora_alpha: int = Field(32, ge=1, description="the adapter is scaled by alpha / rank")
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$", description="cpu, cuda or cuda:N")
    dtype: Literal["auto", "float32", "bfloat16"] = Field("auto", description="auto: bfloat16 where native")

    save_every: int = Field(20, ge=1, description="steps between checkpoints; the last step is always saved")
    keep: int = Field(2, ge=1, description="newest checkpoints to keep, besides the last good one")
    save_optimizer: bool = Field(True, description="save AdamW's state, which an exact resume needs")
    resume: bool = Field(False, description="continue from the newest checkpoint in the out folder")

    sidecar: str | None = Field(None, description="the sidecar's address; the client's default if left out")
    run: str = Field("grpo", min_length=1, description="the run's name in the sidecar")
    on_hold: Literal["continue", "stop", "rollback"] = Field(
        "stop", description="what to do when a hold becomes a stop"
    )
    max_rollbacks: int = Field(2, ge=0, description="a hold after this many rollbacks stops the run")
    wait_for_verdicts: bool = Field(False, description="pause at each checkpoint until it has been read")
    verdict_timeout: float = Field(300.0, ge=0, description="longest wait for one verdict, in seconds")

    @model_validator(mode="after")
    def _one_weight_for_each_reward(self) -> Self:
        if self.reward_weights is not None and len(self.reward_weights) != len(self.reward):
            raise ValueError(
                f"--reward-weights has {len(self.reward_weights)} values and --reward has "
                f"{len(self.reward)}: give one weight for each function"
            )
        return self
