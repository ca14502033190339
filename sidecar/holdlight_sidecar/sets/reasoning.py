"""Parting a model's reasoning from its reply, by the marks that model families put around it.

It works on text, with no model name, so that every engine parts a completion in the same way.
"""

import re

from holdlight_sidecar.sets.case import Prompt

_CLOSING_MARKS = {
    "<think>": "</think>",  # DeepSeek, Qwen, GLM, OLMo, Nemotron and most others
    "[THINK]": "[/THINK]",  # Mistral
    "<|channel>thought": "<channel|>",  # Gemma 4
    "<seed:think>": "</seed:think>",
    "<mm:think>": "</mm:think>",
    "<|START_THINKING|>": "<|END_THINKING|>",
}
# gpt-oss writes several messages, each with a header that names its channel and its recipient.
_MESSAGE = re.compile(r"(.*?)<\|message\|>(.*?)(?:<\|(?:end|eom|call|return)\|>|\Z)", re.DOTALL)
_TO_ITSELF = re.compile(r"analysis|to=self")
_TOOL_NAME = re.compile(r"to=(?!user\b)[^\s<]+")


def marks_reasoning(template: str) -> bool:
    """Whether a chat template has any family's marks for reasoning."""
    return any(mark in template for mark in (*_CLOSING_MARKS, *_CLOSING_MARKS.values(), "<|message|>"))


def opened_by_prompt(rendered: str, prompt: Prompt) -> str:
    """The mark of the reasoning that a prompt leaves open for the model to continue, or the empty string.

    A mark that a question merely mentions does not count.
    """
    prefill = "" if isinstance(prompt, str) or prompt[-1]["role"] != "assistant" else prompt[-1]["content"]
    for opening, closing in _CLOSING_MARKS.items():
        if rendered.rstrip().endswith(opening) or prefill.rfind(opening) > prefill.rfind(closing):
            return opening
    return ""


def closed_unopened(text: str) -> str:
    """The opening mark that a completion lacks although it has the closing one, or the empty string."""
    lacking = (each for each, closing in _CLOSING_MARKS.items() if closing in text and each not in text)
    return next(lacking, "")


def part_reasoning(text: str, opened: str = "") -> tuple[str | None, str]:
    """The reasoning, or None if there is none, and the reply. Reasoning that never ends has no reply."""
    if "<|message|>" in text or text.startswith("<|channel|>"):
        return _part_messages(text)
    for opening, closing in _CLOSING_MARKS.items():
        if opening == opened or opening in text or closing in text:
            before, _, after = (opening + text if opening == opened else text).rpartition(closing)
            reply, _, unfinished = after.partition(opening)
            return (before.lstrip().removeprefix(opening) + unfinished).strip(), reply.lstrip()
    return None, text


def _part_messages(text: str) -> tuple[str | None, str]:
    thoughts, replies = [], []
    start = 0
    while message := _MESSAGE.match(text, start):
        (header, body), start = message.groups(), message.end()
        if _TO_ITSELF.search(header):
            thoughts.append(body)
        else:
            replies.append(f"{tool[0]} {body}" if (tool := _TOOL_NAME.search(header)) else body)
    return "\n".join(thoughts) if thoughts else None, "\n".join(replies)
