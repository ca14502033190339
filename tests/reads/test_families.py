"""Each engine computes what transformers computes from the model that was saved, whatever its family."""

from importlib.util import find_spec

import pytest

from families import FAMILIES
from holdlight_sidecar.child import Child
from holdlight_sidecar.engines.placement import engine_environment
from holdlight_sidecar.engines.settings import EngineSettings
from holdlight_sidecar.engines.vllm_conversion import LORA_FAMILIES
from models import ENGINES

pytestmark = pytest.mark.slow
long = pytest.mark.families

USUAL_SAVES = ["full", "full", "in_memory_names", "attention_lora", "all_linear_lora"]
WITH_EXPERTS = {"qwen3_moe", "mixtral", "gpt_oss", "glm4_moe", "deepseek_v3"}
UNUSUAL_ADAPTERS = ["dora", "pissa", "modules_to_save", "embedding_lora", "trainable_tokens", "resized_lora"]


@pytest.fixture(scope="module")
def checker(device, tmp_path_factory):
    placement = {"gpu": "0", "gpu_memory_share": 0.2} if device == "cuda" else {}
    environment = engine_environment(EngineSettings(**placement))
    with Child("family_checker:FamilyChecker", placement, env=environment) as child:
        yield child


@pytest.fixture(params=ENGINES)
def engine(request):
    return request.param


def check(checker, engine, family, kinds, folder):
    """Returns what the engine said of each kind of save."""
    outcomes = checker.call("check", engine, family, kinds, folder)
    assert [each for each in outcomes if not each.gap < 1e-3 < 0.02 < each.gap_to_last] == []
    return {each.kind: each.notes for each in outcomes}


def _rows():
    for engine in ENGINES:
        name, marks = (engine, []) if isinstance(engine, str) else (engine.values[0], list(engine.marks))
        for family in FAMILIES:
            # vLLM imports torchvision for both. On a CPU it runs Qwen3.5 in bfloat16 alone.
            if name == "vllm" and (
                family == "qwen3_5" or (family == "qwen3_vl" and not find_spec("torchvision"))
            ):
                continue
            yield pytest.param(name, family, marks=marks if family == "qwen3_moe" else [*marks, long])


@pytest.mark.parametrize(("name", "family"), list(_rows()))
def test_full_weights_and_adapters_of_a_family(checker, name, family, tmp_path):
    notes = check(checker, name, family, USUAL_SAVES, tmp_path)
    if name == "vllm":
        text_family = {"gemma3": "gemma3_text", "gemma4": "gemma4_text", "mistral3": "mistral"}.get(
            family, family
        )
        assert ("merged" not in notes["attention_lora"]) == (text_family in LORA_FAMILIES)
        if family not in WITH_EXPERTS:
            assert notes["full"] == ""


def test_every_family_whose_adapters_vllm_applies_is_checked():
    assert FAMILIES.keys() >= LORA_FAMILIES


@long
@pytest.mark.parametrize(
    ("family", "kinds"),
    [
        ("llama", ["rslora", "rank_pattern", *UNUSUAL_ADAPTERS]),
        ("qwen3", UNUSUAL_ADAPTERS),
        ("llama", ["resized", "resized", "untied"]),
        ("gemma3", ["resized", "dora"]),
        ("glm4_moe+mtp", ["full", "all_linear_lora"]),
        ("gemma4+shared_keys", ["full", "dora"]),
        ("qwen3+fp8", ["in_memory_names", "attention_lora", "dora"]),
        ("gpt_oss+mxfp4", ["in_memory_names", "attention_lora"]),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_other_ordinary_saves(checker, engine, family, kinds, tmp_path):
    check(checker, engine, family, kinds, tmp_path)


@long
def test_a_multimodal_model_that_was_trained_as_a_text_model(checker, tmp_path):
    check(checker, "transformers", "qwen3_5", ["text_model", "text_model_lora"], tmp_path)
