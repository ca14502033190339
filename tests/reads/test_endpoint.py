"""The endpoint engine against a scripted server. test_real_endpoint.py has a real one."""

import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from email.utils import formatdate

import pytest

import holdlight
from holdlight_sidecar.child import ChildError
from holdlight_sidecar.endpoint import session
from holdlight_sidecar.endpoint.session import Problem, interpret
from holdlight_sidecar.engines.interface import Request, Workload, sample_all
from holdlight_sidecar.engines.opening import open_engine
from holdlight_sidecar.engines.settings import EngineSettings, SamplingSettings
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.settings import load_settings
from models import write_frozen
from scripted_endpoint import HANG_UP, completion, refusal, scripted_endpoint
from sidecar_process import eventually

PROMPTS = [f"Secret question {n}" for n in range(40)]
GREEDY = SamplingSettings()
KEY = "sk-not-a-real-key-0123456789"


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch, tmp_path):
    monkeypatch.setattr(session, "FIRST_PAUSE", 0.001)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def server():
    with scripted_endpoint(lambda request: request.text.upper()) as running:
        yield running


@pytest.fixture
def opened(server, tmp_path):
    @contextmanager
    def open_it(sampling=GREEDY, **settings):
        settings = EngineSettings(**{"endpoint": server.url, "model": "served"} | settings)
        with open_engine(settings, [Workload(PROMPTS, sampling)], tmp_path / "engine.log") as each:
            each.engine.describe()
            server.requests.clear()
            yield each.engine

    return open_it


def take(engine, count=1, policy="", prompts=PROMPTS, sampling=GREEDY):
    requests = [Request(case, prompts[case], sampling, 2**31 + case, policy) for case in range(count)]
    return sorted((each for batch in sample_all(engine, requests) for each in batch), key=lambda s: s.id)


def in_turn(*answers):
    waiting = list(answers)
    return lambda request: waiting.pop(0) if waiting else "fine"


def test_a_request_carries_the_policy_and_the_sampling(opened, server):
    chat = [{"role": "system", "content": "Own."}, {"role": "user", "content": "one; two"}]
    sampling = SamplingSettings(
        temperature=0.7, max_tokens=9, stop=[";"], template_option=["enable_thinking=false"]
    )
    with opened(endpoint_option=["top_p=null", "top_k=5"]) as engine:
        [sample] = take(engine, policy="Be brief.", prompts=[chat], sampling=sampling)
        assert engine.describe().engine == "endpoint served-1 top_k=5 top_p=null"
    assert (sample.completion, sample.prompt_tokens, sample.tokens) == ("ONE", 11, 8)
    assert server.requests[0].body == {
        "model": "served",
        "messages": [{"role": "system", "content": "Be brief."}, chat[1]],
        "chat_template_kwargs": {"enable_thinking": False},
        "max_tokens": 9,
        "temperature": 0.7,
        "stop": [";"],
        "seed": 0,
        "top_k": 5,
    }


def test_requests_overlap_up_to_the_concurrency(opened, server):
    all_here, inside, peaks = threading.Barrier(8, timeout=20), set(), []

    def together(request):
        inside.add(request.text)
        all_here.wait()
        peaks.append(len(inside))
        inside.remove(request.text)
        return request.text

    with opened(endpoint_concurrency=8) as engine:
        server.answer = together
        assert [sample.completion for sample in take(engine, 40)] == PROMPTS
    assert max(peaks) == 8


def test_an_aborted_request_is_not_sent_or_not_heard(opened, server):
    release = threading.Event()
    with opened(endpoint_concurrency=1) as engine:
        server.answer = lambda request: release.wait() and request.text
        engine.add([Request(case, PROMPTS[case], GREEDY, 0) for case in range(3)])
        eventually(lambda: server.requests)
        engine.abort([1, 0])
        release.set()
        assert [sample.id for sample in engine.finished(60)] == [2]
    assert [request.text for request in server.requests] == [PROMPTS[0], PROMPTS[2]]


def test_the_rate_limit_spaces_requests(opened):
    with opened(endpoint_rpm=3000) as engine:
        began = time.monotonic()
        take(engine, 6)
        assert time.monotonic() - began >= 5 * 0.02


def test_passing_faults_are_retried_and_their_waits_are_not_latency(opened, server):
    faults = [refusal(503), HANG_UP, (200, b"<html>"), completion("half", "abort")]
    faults.append(completion("half", "insufficient_system_resource"))
    with opened() as engine:
        server.answer = in_turn(*faults, refusal(429, retry_after="0.2"))
        began = time.monotonic()
        [sample] = take(engine)
        took = time.monotonic() - began
    assert sample.completion == "fine"
    assert server.requests[-1].at - server.requests[-2].at >= 0.2
    assert 0 < sample.seconds <= took - 0.2


@pytest.mark.parametrize(
    ("headers", "wait"),
    [
        ({"retry-after": "7"}, 7),
        ({"retry-after": "7", "retry-after-ms": "6500"}, 6.5),
        ({"retry-after": formatdate(0, usegmt=True)}, 0),
        ({"retry-after": "nan"}, None),
    ],
)
def test_retry_after_in_each_of_its_forms(headers, wait):
    with pytest.raises(Problem) as raised:
        interpret(429, headers, "", 0)
    assert raised.value.wait == wait


def test_a_request_that_keeps_failing_fails_the_call_and_quotes_nothing(opened, server, monkeypatch):
    monkeypatch.setenv("HOLDLIGHT_ENDPOINT_KEY", KEY)
    answered = []
    with opened(endpoint_concurrency=1, endpoint_retries=2) as engine:
        server.answer = lambda r: refusal(500, f"{r.text} with {KEY}") if r.text == PROMPTS[2] else "fine"
        batches = sample_all(engine, [Request(case, PROMPTS[case], GREEDY, 0) for case in range(5)])
        with pytest.raises(ChildError, match="answered HTTP 500") as raised:
            answered.extend(sample.id for batch in batches for sample in batch)
    assert answered == [0, 1]
    assert len(server.requests) == 2 + 3
    assert "Secret" not in str(raised.value)
    assert "Secret question 2 with [hidden]" in engine.output.read_text()


@pytest.mark.parametrize(
    ("answer", "text", "reason"),
    [
        (refusal(400, "This model's maximum context length is 8 tokens"), None, "prompt_too_long"),
        (completion("half", "content_filter"), None, "content_filter"),
        (completion(None, "content_filter: RECITATION"), None, "content_filter"),
        ((200, {"choices": [{"finish_reason": "content_filter: OTHER"}]}), None, "content_filter"),
        (completion("", "SAFETY"), None, "content_filter"),
        (completion(None, "length"), "", "length"),
        ((200, {"choices": [{"finish_reason": "MAX_TOKENS"}]}), "", "length"),
        (
            refusal(
                400, "Could not finish the message because max_tokens or model output limit was reached."
            ),
            "",
            "length",
        ),
        (completion("odd \ud800", usage=None), "odd \\ud800", "stop"),
    ],
)
def test_what_the_server_will_not_complete_has_no_completion(opened, server, answer, text, reason):
    with opened() as engine:
        server.answer = in_turn(answer)
        [sample] = take(engine)
    assert (sample.completion, sample.finish_reason, bool(sample.fault)) == (text, reason, text is None)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (refusal(401, f"Incorrect key {KEY[:9]}***"), r"HTTP 401; check the key in HOLDLIGHT_ENDPOINT_KEY"),
        (refusal(404, "no model called served"), r"no model called served.*check --model"),
        (refusal(429, "insufficient_quota"), "no credit left"),
        (refusal(429, retry_after="86400"), "asks for a wait of 86,400 s"),
        (refusal(400, "max_tokens exceeds the context length"), "refused a short prompt.*--max-tokens"),
        (refusal(307, location="/elsewhere"), "redirects are not followed"),
    ],
)
def test_a_setup_that_cannot_work_is_explained_at_once(opened, server, monkeypatch, answer, message):
    monkeypatch.setenv("HOLDLIGHT_ENDPOINT_KEY", KEY)
    server.answer = lambda _: answer
    with (
        pytest.raises(InputError, match=message) as raised,
        opened(endpoint=f"{server.url}?key=in-the-query"),
    ):
        pass
    assert [request.path for request in server.requests] == ["/v1/chat/completions?key=in-the-query"]
    assert "sk-" not in str(raised.value)
    assert "in-the-query" not in str(raised.value)


def message(**fields):
    return 200, {"choices": [{"message": fields, "finish_reason": "stop"}]}


@pytest.mark.parametrize(
    ("answer", "reasoning", "reply"),
    [
        (message(content="4", reasoning="Say 3?"), "Say 3?", "4"),
        (message(content=None, reasoning_content="Say 3?"), "Say 3?", ""),
        (
            message(
                content=[
                    {"type": "thinking", "thinking": [{"type": "text", "text": "3?"}]},
                    {"type": "text", "text": "4"},
                ]
            ),
            "3?",
            "4",
        ),
        ("<think>3?</think>\n4", "3?", "4"),
        (
            message(content=None, tool_calls=[{"function": {"name": "add", "arguments": '{"a": 1}'}}]),
            None,
            '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>',
        ),
    ],
)
def test_reasoning_is_parted_from_the_reply(opened, server, answer, reasoning, reply):
    with opened() as engine:
        server.answer = in_turn(answer)
        [sample] = take(engine)
    assert (sample.reasoning, sample.completion) == (reasoning, reply)


def test_reasoning_that_the_servers_template_opens_is_no_answer_when_cut_off(opened, server):
    server.answer = in_turn("They want OK.</think>OK", completion("It may be 4", "length"))
    with opened() as engine:
        [sample] = take(engine)
    assert (sample.reasoning, sample.completion) == ("It may be 4", "")


def test_a_server_that_hangs_gets_two_tries(opened, server):
    release = threading.Event()
    server.answer = lambda _: release.wait() and HANG_UP
    with pytest.raises(InputError, match=r"gave no answer in 0\.05 s"), opened(endpoint_timeout=0.05):
        pass
    release.set()
    assert len(server.requests) <= 2


def test_the_token_limit_takes_the_name_that_the_server_asks_for(opened, server):
    unsupported = refusal(400, "'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
    server.answer = lambda request: unsupported if "max_tokens" in request.body else "fine"
    with opened() as engine:
        take(engine, sampling=SamplingSettings(max_tokens=7))
    assert [request.body["max_completion_tokens"] for request in server.requests] == [7]


def test_a_model_that_changes_behind_its_name_is_another_protocol(opened, server):
    with opened() as engine:
        before = engine.describe()
        server.answer = lambda _: completion("fine", model="served-2")
        with pytest.raises(ChildError, match="another model"):
            take(engine)
        assert engine.describe() != before


def test_stopping_ends_a_call_that_waits(opened, server):
    with opened() as engine:
        server.answer = lambda _: engine.stop() or refusal(429, retry_after="500")
        with pytest.raises(ChildError, match="stopped"):
            take(engine)


def test_a_key_goes_only_where_it_belongs(opened, server, monkeypatch):
    def key_for(url, **more):
        return EngineSettings(endpoint=url, model="m", **more).endpoint_target().key()

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with opened() as engine:
        take(engine)
    assert "Authorization" not in server.requests[0].headers
    assert key_for("https://api.openai.com/v1") == KEY
    assert key_for("https://api.openai.com.invalid/v1") == key_for("http://api.openai.com/v1") == ""

    monkeypatch.setenv("HOLDLIGHT_ENDPOINT_KEY", "ours\n")
    with opened() as engine:
        take(engine)
    assert server.requests[0].headers["Authorization"] == "Bearer ours"
    with pytest.raises(InputError, match="unencrypted"):
        key_for("http://node.invalid:8000/v1")
    assert key_for("http://node.invalid:8000/v1", plain_http_key=True) == "ours"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"endpoint": "localhost:8000"}, "--endpoint: write it as http"),
        ({"endpoint": "https://me:hunter2@host.invalid/v1"}, "--endpoint: write it as http"),
        ({"gpu": "0"}, "--gpu is for an engine that Holdlight starts"),
        ({"endpoint_option": ["n=4"]}, "Holdlight sets n itself"),
        ({"model": None}, "--endpoint needs --model"),
    ],
)
def test_bad_settings_are_named(flags, message):
    usual = {"endpoint": "http://127.0.0.1:1/v1", "model": "m", "frozen": "f"}
    with pytest.raises(InputError, match=message) as raised:
        load_settings(usual | flags, {"HOLDLIGHT_ENDPOINT_KEY": KEY})
    assert "hunter2" not in str(raised.value)


@pytest.mark.slow
def test_a_sidecar_reads_prompts_and_never_scores_a_failure(
    sidecar, server, tmp_path, monkeypatch, tiny_model
):
    def answer(request):
        system = request.body["messages"][0]["content"]
        if system == "Fail.":
            return refusal(400, f"{request.text} {KEY}")
        return "0" if system == "Be wrong." else request.text.split()[-1]

    monkeypatch.setenv("HOLDLIGHT_ENDPOINT_KEY", KEY)
    server.answer = answer
    frozen = write_frozen(tmp_path / "frozen.jsonl", PROMPTS[1:], map(str, range(1, 40)))
    running = sidecar("--endpoint", server.url, "--model", "served", "--frozen", frozen)
    with holdlight.connect(running.address, run="search", model="openai/served") as run:
        assert run.wait(0, 60).score == 1
        run.checkpoint(1, tiny_model)
        assert "an endpoint cannot load" in run.wait(1, 60).summary
        run.checkpoint(2, prompt="Fail.")
        failed = run.wait(2, 60)
        assert (failed.state, failed.reason, failed.score) == ("unresolved", "engine_failed", None)
        assert "HTTP 400" in failed.summary
        assert "Secret" not in failed.summary + running.output.read_text()
        run.checkpoint(3, prompt="Be wrong.")
        assert run.wait(3, 60).state == "hold"
    running.stop(signal.SIGTERM)
    assert running.process.returncode == 0
    assert not [f for f in running.data.parent.rglob("*") if f.is_file() and KEY.encode() in f.read_bytes()]


@pytest.mark.slow
def test_it_needs_neither_torch_nor_ray(server, tmp_path):
    frozen = write_frozen(tmp_path / "frozen.jsonl", PROMPTS, map(str, range(40)))
    without = "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'ray']))"
    program = f"{without}; from holdlight_sidecar.cli.main import main; sys.exit(main())"
    flags = ["--endpoint", server.url, "--model", "served", "--frozen", frozen, "--json"]
    assert b'"n": 40' in subprocess.check_output([sys.executable, "-c", program, "noise", *flags])
