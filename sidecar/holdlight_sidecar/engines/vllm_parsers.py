"""Choosing vLLM's tool and reasoning parsers for a model, from what its chat template writes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from holdlight_sidecar.engines.prompts import render
from holdlight_sidecar.engines.settings import SamplingSettings

# The first mark that the template has decides, since later families' marks contain earlier ones'.
_TOOL_PARSERS = {
    "<|channel|>": "openai",
    "<|tool_call>": "gemma4",
    "<seed:tool_call>": "seed_oss",
    "<minimax:tool_call>": "minimax_m2",
    "<arg_key>": "glm45",
    "<parameter=": "qwen3_xml",
    "<|tool_call_start|>": "lfm2",
    "<|tool_calls_section_begin|>": "kimi_k2",
    "[TOOL_CALLS]": "mistral",
    "<function_calls>": "olmo3",
    "ipython": "llama3_json",
}
_REASONING_PARSERS = {
    "<|channel|>": "openai_gptoss",
    "<|channel>": "gemma4",
    "<seed:think>": "seed_oss",
    "[THINK]": "mistral",
}


@dataclass(frozen=True)
class Parsers:
    """The names that `vllm serve` would be given as --tool-call-parser and --reasoning-parser."""

    tool_calls: str
    reasoning: str
    """Empty for a model that does not reason."""
    template_defaults: Mapping[str, Any]
    """What the template assumes and the parsers have to be told."""


def choose_parsers(tokenizer: Any, options: Mapping[str, Any]) -> Parsers:
    """`options` are the user's --vllm-option pairs, which can name either parser."""
    template = str(tokenizer.chat_template or "")
    ending = tokenizer.decode(render(tokenizer, "Hello", SamplingSettings())).rstrip()
    tool_calls = next((name for mark, name in _TOOL_PARSERS.items() if mark in template), "hermes")
    if "tool▁calls▁begin" in template:
        tool_calls = "deepseek_v3" if "```json" in template else "deepseek_v31"
    reasoning = next((name for mark, name in _REASONING_PARSERS.items() if mark in template), "")
    switchable = "enable_thinking" in template and "<think>" in template
    # These parsers take a completion without `</think>` for reasoning, so the tag alone is not enough.
    if not reasoning and (switchable or ending.endswith("<think>")):
        if "</think>" not in tokenizer.get_vocab():
            reasoning = "olmo3"  # the one that matches text rather than tokens
        elif switchable:
            reasoning = "glm45" if tool_calls == "glm45" else "qwen3"
        else:
            reasoning = "deepseek_r1"
    return Parsers(
        options.get("tool_call_parser", tool_calls),
        options.get("reasoning_parser", reasoning) or "",
        {"enable_thinking": False} if switchable and ending.endswith("</think>") else {},
    )
