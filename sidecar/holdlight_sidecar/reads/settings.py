"""How the frozen set is sampled, and on what."""

import json
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _pairs(value: Any) -> Any:
    """KEY=VALUE flags as a table. A value that reads as JSON keeps its type."""
    if not isinstance(value, list):
        return value
    table = {}
    for pair in value:
        key, equals, text = str(pair).partition("=")
        if not equals:
            raise ValueError(f"{pair!r} is not KEY=VALUE")
        parsed: Any = text
        with suppress(ValueError):
            parsed = json.loads({"True": "true", "False": "false"}.get(text, text))
        table[key.replace("-", "_")] = parsed
    return table


Options = Annotated[dict[str, Any], BeforeValidator(_pairs)]


class ReadSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    model: str | None = Field(default=None, description="the starting model: a Hugging Face name or a folder")
    engine: Literal["auto", "vllm", "transformers"] = Field(
        default="auto", description="vllm or transformers; auto takes vLLM where it is installed"
    )
    gpu: str | None = Field(
        default=None,
        pattern=r"^[\w-]+(,[\w-]+)*$",
        description="the GPUs to use, as nvidia-smi numbers them (7, or 6,7); without this, the CPU",
    )
    gpu_memory_share: float | None = Field(
        default=None, gt=0, le=1, description="share of each GPU's memory; needed where one is in use"
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        default="auto", description="auto is bfloat16 where the processor has it, else float32"
    )
    vllm_option: Options = Field(default_factory=dict, description="KEY=VALUE for vllm.LLM; repeatable")
    trust_remote_code: bool = Field(default=False, description="run the model's own Python code")
    engine_timeout: float = Field(
        default=1800, gt=0, description="seconds without progress before the engine is restarted"
    )

    max_tokens: int = Field(default=1024, ge=1, le=2**20, description="most tokens in a completion")
    temperature: float = Field(default=0.0, ge=0, description="0 is greedy")
    top_p: float = Field(default=1.0, gt=0, le=1, description="nucleus sampling")
    samples: int = Field(default=1, ge=1, le=1024, description="completions per case; needs a temperature")
    sampling_seed: int = Field(default=0, ge=0, lt=2**32, description="seeds every sample")
    fresh_seeds: bool = Field(default=False, description="draw new random numbers for each read")
    stop: list[Annotated[str, Field(min_length=1)]] = Field(
        default_factory=list, description="text that ends a completion; repeatable"
    )
    system_prompt: str | None = Field(default=None, description="for cases that have none of their own")
    chat_template: bool = Field(default=True, description="wrap text prompts in the model's chat template")
    template_option: Options = Field(
        default_factory=dict, description="KEY=VALUE for the chat template, like enable_thinking=false"
    )
