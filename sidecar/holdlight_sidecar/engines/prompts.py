"""Cases as the messages, text or tokens that the model sees."""

from datetime import datetime
from typing import Any

from holdlight_sidecar.engines.interface import Tools
from holdlight_sidecar.engines.settings import SamplingSettings
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.sets.case import Prompt

# Some templates write today's date, which would change the prompts, and so the protocol, at midnight.
PINNED_DATE = datetime(2026, 1, 1)
TEMPLATE_CLOCK = {"strftime_now": PINNED_DATE.strftime}
_EXAMPLE_TURNS = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "The reply"}]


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


def uses_template(tokenizer: Any, prompt: Prompt, settings: SamplingSettings) -> bool:
    return not isinstance(prompt, str) or bool(tokenizer.chat_template and settings.chat_template)


def end_of_turn(tokenizer: Any) -> int | None:
    """The token that the chat template ends a reply with. Trainers stop there too."""
    try:
        text = tokenizer.apply_chat_template(_EXAMPLE_TURNS, tokenize=False)
    except Exception:  # There is no template, or it refuses these turns.
        return None
    _, found, ending = text.rpartition(_EXAMPLE_TURNS[-1]["content"])
    tokens = [
        each
        for each in tokenizer.encode(ending, add_special_tokens=False)
        if tokenizer.decode([each]).strip()
    ]
    marks = [each for each in tokens if each in tokenizer.added_tokens_decoder]
    if not found or not marks or marks[0] != tokens[0]:
        return None
    # Plain words after the marks are the header of another turn, which some templates always begin.
    return int(marks[-1] if marks == tokens else marks[0])


def render(
    tokenizer: Any, prompt: Prompt, settings: SamplingSettings, policy_prompt: str = "", tools: Tools = ()
) -> list[int]:
    if not uses_template(tokenizer, prompt, settings):
        return list(tokenizer.encode(as_text(str(prompt), policy_prompt, settings)))
    if not tokenizer.chat_template:
        raise InputError("the --model has no chat template; give the frozen set text prompts")
    messages = as_messages(prompt, policy_prompt, settings)
    prefilled = messages[-1]["role"] == "assistant"
    text = tokenizer.apply_chat_template(
        messages,
        tokenize=False,
        add_generation_prompt=not prefilled,
        continue_final_message=prefilled,
        **TEMPLATE_CLOCK | settings.template_option | ({"tools": list(tools)} if tools else {}),
    )
    return list(tokenizer.encode(text, add_special_tokens=False))
