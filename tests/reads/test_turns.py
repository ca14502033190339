"""Where a turn ends and what its reply is, on real engines, with a model whose words are known."""

import hashlib
import json
from itertools import pairwise

import pytest

from holdlight_sidecar.checkpoints.weights import checkpoint_weights, starting_weights
from holdlight_sidecar.engines.interface import Request, Workload, sample_all
from holdlight_sidecar.engines.opening import open_engine
from holdlight_sidecar.engines.settings import EngineSettings, SamplingSettings
from models import ENGINES, SMALL_CACHE, edited_copy
from tiny_model import CHAT_TEMPLATE, save_tiny_model

pytestmark = pytest.mark.slow

CALL = '{"name": "add", "arguments": {"a": 1}}'
# Each token is followed by the next in its chain, whatever came before.
CHAINS = [
    ["<think>", "3", "?", "</think>", "4", "<|end|>", "7", "7"],
    ["T", "<tool_call>", CALL, "</tool_call>", "<|end|>"],
    ["S", "5", "<|user|>", "6", "6"],
]
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}{{ strftime_now('%Y') }}"
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|><think>"
    "{% if not enable_thinking %}</think>{% endif %}{% if tools %}T{% endif %}{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
THINKING = {"enable_thinking": True}


@pytest.fixture(scope="module")
def chained_model(tmp_path_factory):
    """A base model: its own end token is not the one that its template ends a turn with."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    shape = {"vocab_size": 128, "hidden_size": 128, "tie_word_embeddings": False, "eos_token_id": 0}
    folder = save_tiny_model(tmp_path_factory.mktemp("chained"), **shape)
    tokenizer = AutoTokenizer.from_pretrained(folder, eos_token="<|pad|>", chat_template=TEMPLATE)
    tokenizer.chat_template = TEMPLATE
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>", CALL])
    tokenizer.save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    for parameter in [*model.model.layers.parameters(), model.lm_head.weight]:
        parameter.zero_()
    model.model.embed_tokens.weight.copy_(torch.eye(128))
    for chain in CHAINS:
        for token, following in pairwise(tokenizer.convert_tokens_to_ids(chain)):
            model.lm_head.weight[following, token] = 10
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=ENGINES)
def running(request, chained_model, tmp_path_factory):
    options, workloads = {}, [Workload(["Hi"], SamplingSettings())]
    if request.param == "vllm":
        options, workloads = SMALL_CACHE, [*workloads, Workload([], SamplingSettings())]
    settings = EngineSettings(
        model=str(chained_model), engine=request.param, dtype="float32", vllm_option=options
    )
    with open_engine(settings, workloads, tmp_path_factory.mktemp("engine") / "engine.log") as opened:
        yield opened


@pytest.fixture
def engine(running):
    running.engine.load(starting_weights(running.start))
    return running.engine


def said(engine, prompt="Hi", tools=(), **sampling):
    request = Request(0, prompt, SamplingSettings(**{"max_tokens": 6} | sampling), 0, tools=tools)
    [[sample]] = sample_all(engine, [request])
    return sample.reasoning, sample.completion, sample.finish_reason


def test_a_chat_ends_at_the_templates_end_of_turn(engine):
    assert said(engine) == (None, "4", "stop")
    assert said(engine, "4", chat_template=False) == (None, "77777", "length")


def test_a_stop_can_be_a_special_token(engine):
    assert said(engine, "S", chat_template=False) == (None, "56666", "length")
    for stop in ("<|user|>", "<|user|>6"):
        assert said(engine, "S", chat_template=False, stop=[stop]) == (None, "5", "stop")


def test_a_checkpoint_ends_at_its_own_ids(running, engine, chained_model, tmp_path):
    folder = edited_copy(chained_model, tmp_path / "saved", dict)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, 4]}))  # 4 is <|user|>
    engine.load(checkpoint_weights(running.start, folder))
    assert said(engine, "S", chat_template=False) == (None, "5", "stop")


def test_reasoning_that_the_template_opens_is_never_the_reply(engine):
    assert said(engine, template_option=THINKING) == ("3?", "4", "stop")
    assert said(engine, template_option=THINKING, max_tokens=2) == ("3?", "", "length")


def test_a_cases_tools_go_to_the_template(engine):
    assert said(engine, tools=TOOLS) == (None, f"<tool_call>{CALL}</tool_call>", "stop")


def test_a_harness_gets_reasoning_and_tool_calls_parsed(running, engine):
    if running.name != "vllm":
        with pytest.raises(Exception, match="no set for a harness"), engine.serve(SamplingSettings(), 0):
            pass
        return
    import openai

    with engine.serve(SamplingSettings(max_tokens=8), 0) as served:
        client = openai.OpenAI(base_url=served.url, api_key=served.key)
        asked = {"model": served.model, "messages": [{"role": "user", "content": "Hi"}]}
        thinking = {"extra_body": {"chat_template_kwargs": THINKING}}
        assert client.chat.completions.create(**asked).choices[0].message.content == "4"
        thought = client.chat.completions.create(**asked, **thinking).choices[0].message
        assert (thought.reasoning, thought.content) == ("3?", "4")
        deltas = [
            each.choices[0].delta for each in client.chat.completions.create(**asked, **thinking, stream=True)
        ]
        assert "".join(each.content or "" for each in deltas) == "4"
        [called] = client.chat.completions.create(**asked, tools=TOOLS).choices
        [call] = called.message.tool_calls
        assert (called.finish_reason, call.function.name, call.function.arguments) == (
            "tool_calls",
            "add",
            '{"a": 1}',
        )
        prompt = client.chat.completions.create(**asked, extra_body={"return_prompt_text": True}).prompt_text
        assert prompt.startswith("2026<|user|>")


@pytest.mark.parametrize(
    ("template", "end", "text", "chat", "has_a_rule"),
    [
        (CHAT_TEMPLATE, 1, "Hi", True, False),
        (CHAT_TEMPLATE + "<think>", 1, "Hi", True, True),
        (CHAT_TEMPLATE + "{# </think> #}", 1, "Hi", True, True),
        (CHAT_TEMPLATE, 0, "Hi", True, True),
        (CHAT_TEMPLATE + "<think>", 0, "Hi", False, False),
        (CHAT_TEMPLATE, 1, "Hi <think>", False, True),
    ],
)
def test_the_digest_is_of_the_tokens_alone_unless_a_rule_changes_the_reply(
    tmp_path, template, end, text, chat, has_a_rule
):
    from transformers import AutoTokenizer

    from holdlight_sidecar.checkpoints.starting_model import StartingModel
    from holdlight_sidecar.engines.interface import EngineSpec
    from holdlight_sidecar.engines.prompts import render
    from holdlight_sidecar.engines.sampler import Sampler

    folder = save_tiny_model(tmp_path, eos_token_id=end)
    tokenizer = AutoTokenizer.from_pretrained(folder, eos_token=["<|pad|>", "<|end|>"][end])
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    sampling = SamplingSettings(chat_template=chat)
    spec = EngineSpec("transformers", folder, starting_weights(StartingModel(str(folder))), EngineSettings())
    [rendered] = Sampler(spec, [Workload([text], sampling)]).describe().workloads
    of_tokens = hashlib.sha256(json.dumps([render(tokenizer, text, sampling)]).encode()).hexdigest()[:32]
    assert (rendered.digest != of_tokens) == has_a_rule
