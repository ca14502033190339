"""Cases as the messages, text or tokens that the model sees."""

from collections.abc import Sequence
from typing import Any

from holdlight_sidecar.engines.settings import ReadSettings
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.sets.case import Prompt


def as_text(prompt: str, policy_prompt: str, settings: ReadSettings) -> str:
    return "\n\n".join(filter(None, [policy_prompt or settings.system_prompt, prompt]))


def as_messages(prompt: Prompt, policy_prompt: str, settings: ReadSettings) -> list[dict[str, str]]:
    """A policy's prompt takes the place of any other system prompt."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    own = messages.pop(0)["content"] if messages[0]["role"] == "system" else None
    if (system := policy_prompt or (settings.system_prompt if own is None else own)) is not None:
        messages.insert(0, {"role": "system", "content": system})
    return messages


def until_stop(text: str, settings: ReadSettings) -> str:
    for stop in settings.stop:
        text = text.partition(stop)[0]
    return text


def render(
    tokenizer: Any, prompts: Sequence[Prompt], policy_prompt: str, settings: ReadSettings
) -> list[list[int]]:
    has_template = bool(tokenizer.chat_template)
    rendered = []
    for prompt in prompts:
        if isinstance(prompt, str) and not (has_template and settings.chat_template):
            rendered.append(tokenizer.encode(as_text(prompt, policy_prompt, settings)))
            continue
        if not has_template:
            raise InputError(
                f"--model {settings.model} has no chat template; give the frozen set text prompts"
            )
        messages = as_messages(prompt, policy_prompt, settings)
        prefilled = messages[-1]["role"] == "assistant"
        text = tokenizer.apply_chat_template(
            messages,
            tokenize=False,
            add_generation_prompt=not prefilled,
            continue_final_message=prefilled,
            **settings.template_option,
        )
        rendered.append(tokenizer.encode(text, add_special_tokens=False))
    return rendered
