"""Parting reasoning from replies, and what is read from the real chat templates that TRL ships."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from holdlight_sidecar.engines.prompts import end_of_turn, render
from holdlight_sidecar.engines.settings import SamplingSettings
from holdlight_sidecar.engines.vllm_parsers import choose_parsers
from holdlight_sidecar.sets.reasoning import opened_by_prompt, part_reasoning

ANALYSIS = "<|channel|>analysis<|message|>Is it A?"


@pytest.mark.parametrize(
    ("text", "opened", "reasoning", "reply"),
    [
        (" 4\n", "", None, " 4\n"),
        ("<think>\n3?\n</think>\n\n4", "", "3?", "4"),
        ("<think>It is 4", "", "It is 4", ""),
        ("It is 4", "<think>", "It is 4", ""),
        ("3?</think>4", "<think>", "3?", "4"),
        ("3?</think>4", "", "3?", "4"),
        ("<think>3?</think>4<think>or 5", "", "3?or 5", "4"),
        (f"{ANALYSIS}<|end|><|start|>assistant<|channel|>final<|message|>B", "", "Is it A?", "B"),
        (ANALYSIS, "", "Is it A?", ""),
        (f"{ANALYSIS}<|end|><|start|>assistant<|channel|>fi", "", "Is it A?", ""),
        (
            "<|channel|>commentary to=functions.add <|constrain|>json<|message|>{}",
            "",
            None,
            "to=functions.add {}",
        ),
    ],
)
def test_reasoning_is_parted_from_the_reply(text, opened, reasoning, reply):
    assert part_reasoning(text, opened) == (reasoning, reply)


def test_a_prompt_opens_reasoning_only_at_its_end_or_in_a_prefill():
    asked = [{"role": "user", "content": "Reason in <think> tags."}]
    assert opened_by_prompt("Reason in <think> tags.<|assistant|>", asked) == ""
    assert opened_by_prompt("Assistant: <think>\n", "text") == "<think>"
    assert opened_by_prompt("", [*asked, {"role": "assistant", "content": "<think>First,"}]) == "<think>"
    assert opened_by_prompt("", [*asked, {"role": "assistant", "content": "<think></think>So"}]) == ""


@pytest.fixture
def with_template(tiny_model):
    """The tiny tokenizer with a real template, and that template's tags as tokens."""
    from transformers import AutoTokenizer

    def make(name):
        tokenizer = AutoTokenizer.from_pretrained(tiny_model, bos_token="<s>", eos_token="</s>")
        file = Path(find_spec("trl").origin).with_name("chat_templates") / f"{name}.jinja"
        tokenizer.chat_template = file.read_text()
        tokenizer.add_tokens(sorted(set(re.findall(r"<[\w|/]+>|\[/?[A-Z_]{4,}\]", tokenizer.chat_template))))
        return tokenizer

    return make


@pytest.mark.parametrize(
    ("name", "end", "tool_parser", "reasoning_parser"),
    [
        ("qwen2_5_base", "<|im_end|>", "hermes", ""),
        ("qwen3", "<|im_end|>", "hermes", "qwen3"),
        ("qwen3_instruct_2507_v2", "<|im_end|>", "hermes", ""),
        ("qwen3_thinking_2507", "<|im_end|>", "hermes", "deepseek_r1"),
        ("qwen3_5_think", "<|im_end|>", "qwen3_xml", "qwen3"),
        ("llama3_1", "<|eot_id|>", "llama3_json", ""),
        ("llama3_1_v2", "<|eot_id|>", "hermes", ""),
        ("gptoss", "<|return|>", "openai", "openai_gptoss"),
        ("gemma4", "<turn|>", "gemma4", "gemma4"),
        ("glm4moe", None, "glm45", "glm45"),
        ("mistral_nemo", "</s>", "mistral", ""),
    ],
)
def test_a_template_shows_its_end_of_turn_and_its_parsers(
    with_template, name, end, tool_parser, reasoning_parser
):
    tokenizer = with_template(name)
    parsers = choose_parsers(tokenizer, {})
    assert end_of_turn(tokenizer) == (end and tokenizer.convert_tokens_to_ids(end))
    assert (parsers.tool_calls, parsers.reasoning) == (tool_parser, reasoning_parser)


@pytest.mark.parametrize(
    "name", ["qwen3", "glm4moe", "gptoss", "diffusion_gemma", "mistral_large_4", "muse_glimmer"]
)
def test_a_turn_as_its_template_writes_it_is_parted(with_template, name):
    tokenizer, asked = with_template(name), [{"role": "user", "content": "Which?"}]
    turn = {"role": "assistant", "content": "B"} | dict.fromkeys(
        ["reasoning_content", "thinking", "reasoning"], "A?"
    )
    prompt = tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
    whole = tokenizer.apply_chat_template([*asked, turn], tokenize=False)
    written = whole.partition("Which?")[2].removeprefix(prompt.partition("Which?")[2])
    assert part_reasoning(written[: written.rindex("B") + 1]) == ("A?", "B")


def test_a_template_is_given_the_tools_and_a_date_that_never_changes(with_template):
    tokenizer = with_template("gptoss")
    tool = {"type": "function", "function": {"name": "add_up", "description": "Adds.", "parameters": {}}}
    text = tokenizer.decode(render(tokenizer, "Hello", SamplingSettings(), tools=[tool]))
    assert "add_up" in text
    assert "2026-01-01" in text
