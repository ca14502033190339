"""The warm vLLM as an endpoint for a harness, through OpenAI's own client."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from holdlight_sidecar.checkpoints.weights import checkpoint_weights, starting_weights
from holdlight_sidecar.engines.interface import Request, Workload, sample_all
from holdlight_sidecar.engines.opening import open_engine
from holdlight_sidecar.engines.settings import EngineSettings, SamplingSettings
from holdlight_sidecar.errors import InputError
from models import SMALL_CACHE, greedy

pytest.importorskip("vllm")
openai = pytest.importorskip("openai")
pytestmark = [pytest.mark.slow, pytest.mark.vllm, pytest.mark.filterwarnings("ignore:deprecated")]

PROMPTS = ["Hi", "What is 7 + 1?", "A short one?"]
GREEDY, HOT = SamplingSettings(max_tokens=10), SamplingSettings(max_tokens=10, temperature=1)
WORKLOADS = [Workload(PROMPTS, GREEDY), Workload([], GREEDY)]
ENDLESS = {"max_tokens": 480, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def running(models, tmp_path_factory):
    settings = EngineSettings(model=str(models / "start"), dtype="float32", vllm_option=SMALL_CACHE)
    with open_engine(settings, WORKLOADS, tmp_path_factory.mktemp("engine") / "engine.log") as opened:
        yield opened


@pytest.fixture
def engine(running):
    running.engine.load(starting_weights(running.start))
    return running.engine


@contextmanager
def client_of(engine, sampling=GREEDY, seed=0, policy_prompt=""):
    with engine.serve(sampling, seed, policy_prompt) as served:
        assert served.url.startswith("http://127.0.0.1:")
        yield openai.OpenAI(base_url=served.url, api_key=served.key, max_retries=0)


def chat(client, prompt, **fields):
    return client.chat.completions.create(
        model="checkpoint", messages=[{"role": "user", "content": prompt}], **fields
    )


def texts(client, prompts=PROMPTS, **fields):
    return [chat(client, prompt, **fields).choices[0].message.content for prompt in prompts]


def test_it_says_what_the_checkpoint_says_beside_the_other_sets(engine, models):
    expected = greedy(models / "start", PROMPTS, 10)
    with client_of(engine) as client:
        stream = chat(client, "Hi", stream=True, **ENDLESS)
        next(stream)
        requests = [Request(number, prompt, GREEDY, 0) for number, prompt in enumerate(PROMPTS)]
        samples = sorted(
            (each.id, each.completion) for batch in sample_all(engine, requests) for each in batch
        )
        assert texts(client) == expected == [completion for _, completion in samples]
        stream.close()
        streamed = chat(client, "Hi", stream=True)
        assert "".join(each.choices[0].delta.content or "" for each in streamed) == expected[0]
        assert [model.id for model in client.models.list()] == ["checkpoint"]


def test_the_sets_sampling_is_the_default_and_a_request_can_differ(engine, models):
    [said] = greedy(models / "start", ["Hi"], 10)
    rendered = {"model": "checkpoint", "prompt": "<|user|>Hi<|end|><|assistant|>"}
    with client_of(engine, SamplingSettings(max_tokens=10, stop=[said[-1]])) as client:
        assert client.completions.create(**rendered).choices[0].text == said.partition(said[-1])[0]
        assert client.completions.create(**rendered, stop=[]).choices[0].text == said
        assert chat(client, "Hi", max_tokens=3, stop=[]).usage.completion_tokens == 3
        [echoed] = client.completions.create(**rendered, echo=True, logprobs=1, max_tokens=0).choices
        assert len(echoed.logprobs.token_logprobs) == 5
    with client_of(engine, policy_prompt="Be brief.") as client:
        [[sample]] = sample_all(engine, [Request(0, "Hi", GREEDY, 0, "Be brief.")])
        assert texts(client, ["Hi"]) == [sample.completion] != [said]


def test_reads_share_seeds_in_any_order_and_repeats_differ(engine):
    with client_of(engine, HOT) as client:
        first, again = texts(client), texts(client)
    with client_of(engine, HOT) as client, client_of(engine, HOT, seed=1) as other:
        assert texts(client, PROMPTS[::-1])[::-1] == first != again == texts(client)
        assert texts(other) != first
        assert len({choice.message.content for choice in chat(other, "Hi", n=3).choices}) == 3


def test_a_bad_request_fails_alone(engine):
    with client_of(engine) as client:
        with pytest.raises(openai.BadRequestError, match="context length"):
            chat(client, "x" * 600)
        with pytest.raises(openai.BadRequestError):
            chat(client, "Hi", logit_bias={"100000": 1})
        with pytest.raises(openai.BadRequestError):
            client.chat.completions.create(model="checkpoint", messages=[])
        with pytest.raises(openai.AuthenticationError):
            chat(client.with_options(api_key="another"), "Hi")
        assert texts(client)
    assert engine.finished(0) == []


def test_a_late_request_is_never_answered_by_other_weights(running, engine, models):
    with client_of(engine) as ended:
        stream = chat(ended, "Hi", stream=True, **ENDLESS)
        next(stream)
    with pytest.raises(openai.APIError, match="not that of a read"):
        list(stream)
    other = checkpoint_weights(running.start, models / "other")
    with client_of(engine) as overtaken, ThreadPoolExecutor(1) as thread:
        unfinished = thread.submit(chat, overtaken, "Hi", **ENDLESS)
        engine.load(other)
        assert isinstance(unfinished.exception(), openai.AuthenticationError)
        for late in (ended, overtaken):
            with pytest.raises(openai.AuthenticationError):
                chat(late, "Hi")
    with client_of(engine) as client:
        assert texts(client) == greedy(models / "other", PROMPTS, 10)
    engine.load(checkpoint_weights(running.start, models / "adapter"))
    with client_of(engine) as client:
        assert texts(client) == greedy(models / "start", PROMPTS, 10, adapter=models / "adapter")


@pytest.mark.parametrize(
    "placement", [{"engine": "transformers"}, {"ray": "auto"}, {"endpoint": "http://127.0.0.1:1/v1"}]
)
def test_other_engines_say_at_once_that_they_cannot_serve(models, tmp_path, placement):
    settings = EngineSettings(model=str(models / "start"), **placement)
    with (
        pytest.raises(InputError, match="a set that a harness reads"),
        open_engine(settings, WORKLOADS, tmp_path),
    ):
        pass
