"""Cases as the messages, text or tokens that the model sees."""

from typing import Any

from holdlight_sidecar.engines.interface import Tools
from holdlight_sidecar.engines.settings import SamplingSettings
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.sets.case import Prompt


def as_text(prompt: str, policy_prompt: str, settings: SamplingSettings) -> str:
    return "\n\n".join(filter(None, [policy_prompt or settings.system_prompt, prompt]))


def as_messages(prompt: Prompt, policy_prompt: str, settings: SamplingSettings) -> list[dict[str, str]]:
    """A policy's prompt takes the place of any other system prompt."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    own = messages.pop(0)["content"] if messages[0]["role"] == "system" else None
    if (system := policy_prompt or (settings.system_prompt if own is None else own)) is not None:
        messages.insert(0, {"role": "system", "content": system})
    return messages


def until_stop(text: str, settings: SamplingSettings) -> str:
    for stop in settings.stop:
        text = text.partition(stop)[0]
    return text


def render(
    tokenizer: Any, prompt: Prompt, settings: SamplingSettings, policy_prompt: str = "", tools: Tools = ()
) -> list[int]:
    if isinstance(prompt, str) and not (tokenizer.chat_template and settings.chat_template):
        return list(tokenizer.encode(as_text(prompt, policy_prompt, settings)))
    if not tokenizer.chat_template:
        raise InputError("the --model has no chat template; give the frozen set text prompts")
    messages = as_messages(prompt, policy_prompt, settings)
    prefilled = messages[-1]["role"] == "assistant"
    text = tokenizer.apply_chat_template(
        messages,
        tokenize=False,
        add_generation_prompt=not prefilled,
        continue_final_message=prefilled,
        **settings.template_option | ({"tools": list(tools)} if tools else {}),
    )
    return list(tokenizer.encode(text, add_special_tokens=False))
