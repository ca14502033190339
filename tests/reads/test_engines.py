"""The contract that every engine keeps, with real engines in their own processes."""

from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from structlog.testing import capture_logs

from holdlight_sidecar.checkpoints.starting_model import StartingModel
from holdlight_sidecar.checkpoints.weights import checkpoint_weights, starting_weights
from holdlight_sidecar.engines.interface import EngineSpec, Request, Workload, sample_all
from holdlight_sidecar.engines.process import SAMPLER, EngineProcess
from holdlight_sidecar.engines.settings import EngineSettings, SamplingSettings
from models import ENGINES, SMALL_CACHE, edited_copy, greedy
from sidecar_process import eventually

pytestmark = pytest.mark.slow

# One token a character, so the shared part spans two of vLLM's 128-token cache blocks.
PREAMBLE = "Answer with care, and show each step of the work. " * 6
PROMPTS = [f"{PREAMBLE}What is {7**n} + {n}?" for n in range(6)] + ["Hi", "A short one?"]
TOO_LONG, NEARLY_TOO_LONG = "x" * 600, "y" * 505
CASES = [*PROMPTS, TOO_LONG, NEARLY_TOO_LONG]
USUAL_CASES = range(len(PROMPTS))
MAX_TOKENS = 10
GREEDY = SamplingSettings(max_tokens=MAX_TOKENS)


@pytest.fixture(scope="module")
def running(device):
    placement = {"gpu": "0", "gpu_memory_share": 0.2} if device == "cuda" else {}

    @contextmanager
    def run(name, folder, scratch, sampler=SAMPLER, vllm_option=(), **options):
        start = StartingModel(str(folder))
        options |= placement | {"vllm_option": SMALL_CACHE | dict(vllm_option) if name == "vllm" else {}}
        settings = EngineSettings(dtype="float32", **options)
        spec = EngineSpec(name, start.folder, starting_weights(start), settings)
        engine = EngineProcess(
            spec, [Workload(CASES, GREEDY), Workload(PROMPTS, GREEDY)], scratch / "engine.log", sampler
        )
        try:
            engine.describe()
            yield engine
        finally:
            engine.stop()

    return run


def take(engine, cases=USUAL_CASES, seed=0, prompt="", sampling=GREEDY):
    requests = [Request(case, CASES[case], sampling, seed + case, prompt) for case in cases]
    samples = {sample.id: sample for batch in sample_all(engine, requests) for sample in batch}
    return [samples[case] for case in cases]


def texts(engine, **options):
    return [sample.completion for sample in take(engine, **options)]


@pytest.fixture(scope="module", params=ENGINES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def start(models):
    return StartingModel(str(models / "start"))


@pytest.fixture(scope="module")
def engine(running, name, models, tmp_path_factory):
    with running(name, models / "start", tmp_path_factory.mktemp("engine")) as started:
        yield started


@pytest.fixture(scope="module")
def expected(models):
    return {name: greedy(models / name, PROMPTS, MAX_TOKENS) for name in ("start", "other")}


def test_a_swapped_engine_says_what_a_fresh_one_does(
    running, name, engine, start, models, expected, tmp_path
):
    assert all(first != second for first, second in zip(expected["start"], expected["other"], strict=True))
    engine.load(starting_weights(start))
    assert texts(engine) == expected["start"]

    starts = engine.starts
    engine.load(checkpoint_weights(start, models / "other"))
    with running(name, models / "other", tmp_path) as fresh:
        assert take(engine) == take(fresh)
    assert texts(engine) == expected["other"]

    engine.load(starting_weights(start))
    assert texts(engine) == expected["start"]
    assert engine.starts == starts


def test_wrapped_names_load_and_the_files_may_change_afterwards(engine, start, models, expected, tmp_path):
    def wrap(tensors):
        return {f"module._orig_mod.{name}": tensor for name, tensor in tensors.items()}

    folder = edited_copy(models / "other", tmp_path / "wrapped", wrap)
    engine.load(checkpoint_weights(start, folder))
    file = folder / "model.safetensors"
    file.write_bytes(bytes(file.stat().st_size))
    assert texts(engine) == expected["other"]


def test_a_checkpoints_added_tokens_are_read_and_written(engine, start, models, expected, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = (auto.from_pretrained(start.folder) for auto in (AutoModelForCausalLM, AutoTokenizer))
    tokenizer.add_tokens(["<answer>", "short"])
    rows = model.resize_token_embeddings(len(tokenizer)).weight.data
    rows[-2] = 1.1 * rows[tokenizer.convert_tokens_to_ids(expected["start"][0][0])]
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    engine.load(checkpoint_weights(start, tmp_path))
    assert texts(engine) == greedy(tmp_path, PROMPTS, MAX_TOKENS)
    assert texts(engine)[0].startswith("<answer>")
    engine.load(starting_weights(start))
    assert texts(engine) == expected["start"]


def test_a_long_prompt_is_never_cut_and_fails_no_other(engine, start):
    engine.load(starting_weights(start))
    usual, too_long, nearly = take(engine, cases=[0, len(PROMPTS), len(PROMPTS) + 1])
    assert (usual.finish_reason, usual.tokens) == ("length", MAX_TOKENS)
    assert (too_long.completion, too_long.finish_reason) == (None, "prompt_too_long")
    assert (nearly.finish_reason, nearly.prompt_tokens + nearly.tokens) == ("length", 512)
    assert [each.too_long for each in engine.describe().workloads] == [1, 0]


def test_a_policy_prompt_changes_what_is_said(engine, start, expected):
    engine.load(starting_weights(start))
    assert texts(engine, prompt="Be brief.") != expected["start"]
    assert texts(engine) == expected["start"]


def test_an_adapter_applies_to_the_starting_model(engine, start, models, expected):
    adapted = greedy(models / "start", PROMPTS, MAX_TOKENS, adapter=models / "adapter")
    assert adapted != expected["start"]
    for folder, wanted in [("adapter", adapted), ("other", expected["other"]), ("adapter", adapted)]:
        engine.load(checkpoint_weights(start, models / folder))
        assert texts(engine) == wanted
    engine.load(starting_weights(start))
    assert texts(engine) == expected["start"]


def test_requests_join_and_leave_while_others_run(engine, start, expected):
    engine.load(starting_weights(start))
    long, hot = SamplingSettings(max_tokens=400), SamplingSettings(max_tokens=3, temperature=1.5)
    [alone] = take(engine, cases=[7], sampling=hot)
    engine.add([Request(100 + n, "Hi", long, 0) for n in range(4)] + [Request(0, PROMPTS[0], GREEDY, 0)])
    engine.add([Request(7, PROMPTS[7], hot, 7), Request(1, PROMPTS[1], GREEDY, 0)])
    engine.abort(range(100, 104))
    samples = {}
    while len(samples) < 3:
        samples |= {sample.id: sample for sample in engine.finished(60)}
    assert [samples[0].completion, samples[1].completion, samples[7]] == [*expected["start"][:2], alone]
    assert engine.finished(0.2) == []


def test_other_weights_never_finish_a_request(engine, start, models, expected):
    engine.load(starting_weights(start))
    engine.add([Request(100 + n, "Hi", SamplingSettings(max_tokens=400), 0) for n in range(4)])
    engine.load(checkpoint_weights(start, models / "other"))
    assert texts(engine) == expected["other"]
    assert engine.finished(0.2) == []


def test_a_sample_depends_on_its_seed_and_not_on_its_batch(engine, start):
    stops = list("abcdefgh")
    sampling = SamplingSettings(max_tokens=MAX_TOKENS, temperature=1.0, top_p=0.9, stop=stops)
    engine.load(starting_weights(start))
    samples = take(engine, sampling=sampling)
    assert take(engine, cases=[3], sampling=sampling) == samples[3:4]
    assert take(engine, seed=100, sampling=sampling) != samples
    assert not set(stops) & set("".join(sample.completion for sample in samples))
    assert any(sample.finish_reason == "stop" and sample.tokens < MAX_TOKENS for sample in samples)


@pytest.mark.parametrize("name", ENGINES[1:])
def test_a_kernel_that_keeps_its_own_copy_gets_a_fresh_engine_and_that_is_said_once(
    running, name, start, models, expected, tmp_path
):
    sampler = "packing_sampler:PackingSampler"
    with running(name, models / "start", tmp_path, sampler) as engine, capture_logs() as said:
        for folder in ("other", "start"):
            engine.load(checkpoint_weights(start, models / folder))
            assert texts(engine) == expected[folder]
    assert sum("starts afresh" in line["event"] for line in said) == 1


@pytest.mark.families
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ENGINES[1:])
def test_workers_in_processes_of_their_own_swap_and_leave_nothing_behind(
    running, name, start, models, expected, tmp_path, monkeypatch
):
    """It is how vLLM runs on GPUs."""
    (scratch := tmp_path.parent / "t").mkdir()  # short, as vLLM puts sockets there
    monkeypatch.setenv("TMPDIR", str(scratch))
    with running(
        name, models / "start", tmp_path, vllm_option={"distributed_executor_backend": "mp"}
    ) as engine:
        with capture_logs() as said:
            engine.load(checkpoint_weights(start, models / "other"))
        assert texts(engine) == expected["other"]
        assert not any("afresh" in line["event"] for line in said)
        mapped = psutil.Process(engine._child.pid).memory_maps()
        shared = [Path(each.path) for each in mapped if each.path.startswith("/dev/shm/psm_")]
        made = [*filter(Path.exists, shared), *scratch.glob("holdlight-*")]
    assert {path.parent for path in made} == {Path("/dev/shm"), scratch}
    eventually(lambda: not any(map(Path.exists, made)))
