"""Each engine computes what transformers computes from the model that was saved, whatever its family."""

from importlib.util import find_spec

import pytest

import families
from families import FAMILIES
from holdlight_sidecar.checkpoints.starting_model import StartingModel
from holdlight_sidecar.checkpoints.weights import checkpoint_weights, starting_weights
from holdlight_sidecar.child import Child
from holdlight_sidecar.engines.interface import EngineSpec
from holdlight_sidecar.engines.placement import engine_environment
from holdlight_sidecar.engines.settings import EngineSettings
from holdlight_sidecar.engines.transformers_engine import TransformersModel
from holdlight_sidecar.engines.vllm_conversion import LORA_FAMILIES
from models import ENGINES, SMALL_CACHE

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
long = pytest.mark.families

# Longer than the models' sliding windows.
PROMPTS = [list(range(6 + n, 26 + 3 * n)) for n in range(3)]
NEW_TOKENS = 6
USUAL_SAVES = ["full", "full", "in_memory_names", "attention_lora", "all_linear_lora"]
WITH_EXPERTS = {"qwen3_moe", "mixtral", "gpt_oss", "glm4_moe", "deepseek_v3"}
TEXT_FAMILY = {"gemma3": "gemma3_text", "gemma4": "gemma4_text", "mistral3": "mistral"}
# vLLM imports torchvision for both, and on a CPU it runs Qwen3.5 in bfloat16 alone.
NOT_ON_VLLM = {"qwen3_5"} if find_spec("torchvision") else {"qwen3_5", "qwen3_vl"}
ADAPTED_EMBEDDINGS = ["modules_to_save", "embedding_lora", "trainable_tokens", "resized_lora"]


class ScoringTransformers:
    """The transformers engine's model, called as `ScoringVllm` is."""

    def call(self, method, *args):
        return getattr(self, method)(*args)

    def start(self, spec):
        self._model = TransformersModel(spec, "float32")

    def load(self, weights):
        self._model.load(weights)
        return []

    def complete(self, prompts, new_tokens):
        parts = [(prompt[:-new_tokens], prompt[-new_tokens:]) for prompt in prompts]
        return [
            (prompt, tokens, scores(self._model.module.cpu(), prompt, tokens)) for prompt, tokens in parts
        ]


def scores(model, prompt, tokens):
    # A token that a resized model has chosen may be beyond another's vocabulary.
    tokens = [token % len(model.get_input_embeddings().weight) for token in tokens]
    rows = families.log_probabilities(model, prompt + tokens)[len(prompt) - 1 :]
    return [row[token].item() for row, token in zip(rows, tokens, strict=False)]


def largest_gap(said, model):
    return max(
        abs(ours - theirs)
        for prompt, tokens, values in said
        for ours, theirs in zip(values, scores(model, prompt, tokens), strict=True)
    )


@pytest.fixture(scope="module")
def settings(device):
    placement = {"gpu": "0", "gpu_memory_share": 0.2} if device == "cuda" else {}
    return EngineSettings(vllm_option=SMALL_CACHE, **placement)


@pytest.fixture(scope="module")
def scoring_vllm(settings):
    with Child("scoring_vllm:ScoringVllm", env=engine_environment(settings)) as child:
        yield child


@pytest.fixture
def check(request, settings, tmp_path, monkeypatch):
    """Loads a checkpoint of each kind and then the starting model, and returns the engine's notes."""
    families.inspect_in_this_process(monkeypatch)

    def check(name, family, kinds):
        engine = request.getfixturevalue("scoring_vllm") if name == "vllm" else ScoringTransformers()
        start = StartingModel(str(families.save_start(family, tmp_path / "start")))
        engine.call("start", EngineSpec(name, start.folder, starting_weights(start), settings))
        notes, last = {}, families.load(start.folder)
        for seed, kind in enumerate([*kinds, "start"], 1):
            if kind == "start":
                saved, weights = families.load(start.folder), starting_weights(start)
            else:
                saved = families.save_checkpoint(start.folder, kind, tmp_path / str(seed), seed)
                weights = checkpoint_weights(start, tmp_path / str(seed))
            notes[kind] = " ".join(engine.call("load", weights))
            said = engine.call("complete", PROMPTS, NEW_TOKENS)
            assert largest_gap(said, saved) < 1e-3, kind
            assert largest_gap(said, last) > 0.02, "an engine that kept the last weights would pass too"
            last = saved
        return notes

    return check


def each_family(names):
    return [pytest.param(name, marks=[] if name == "qwen3_moe" else [long]) for name in names]


@pytest.mark.parametrize("family", each_family(FAMILIES))
def test_a_family_on_transformers(check, family):
    check("transformers", family, USUAL_SAVES)


@pytest.mark.parametrize("name", ENGINES[1:])
@pytest.mark.parametrize("family", each_family(name for name in FAMILIES if name not in NOT_ON_VLLM))
def test_a_family_on_vllm(check, name, family):
    notes = check(name, family, USUAL_SAVES)
    assert ("merged" in notes["attention_lora"]) != (TEXT_FAMILY.get(family, family) in LORA_FAMILIES)
    if family not in WITH_EXPERTS:
        assert notes["full"] == ""


def test_every_family_whose_adapters_vllm_applies_is_checked():
    assert FAMILIES.keys() - NOT_ON_VLLM >= LORA_FAMILIES


@long
@pytest.mark.parametrize("name", ENGINES)
@pytest.mark.parametrize(
    ("family", "kinds"),
    [
        ("llama", ["rslora", "rank_pattern", "dora", "pissa", *ADAPTED_EMBEDDINGS]),
        ("qwen3", ADAPTED_EMBEDDINGS),
        ("llama", ["resized", "resized", "untied"]),
        ("olmo3", ["dora"]),
        ("gemma3", ["resized", "dora"]),
        ("glm4_moe+mtp", ["full", "all_linear_lora"]),
        ("gemma4+shared_keys", ["full", "dora"]),
        ("qwen3+fp8", ["in_memory_names", "attention_lora", "dora"]),
        ("gpt_oss+mxfp4", ["in_memory_names", "attention_lora"]),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_other_ordinary_saves(check, name, family, kinds):
    check(name, family, kinds)


@long
def test_a_multimodal_model_that_was_trained_as_a_text_model(check):
    check("transformers", "qwen3_5", ["text_model", "text_model_lora"])
