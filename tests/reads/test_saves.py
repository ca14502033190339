"""Which saves are read, which are refused and with what words, on real tiny models."""

import shutil

import pytest
import torch
from transformers import AutoTokenizer

import families
from families import edit_json, edit_tensors, save_checkpoint
from holdlight_sidecar.causes.warnings import FAR_FROM_START
from holdlight_sidecar.checkpoints.loading import ModelBuilder, mapped_tensors
from holdlight_sidecar.checkpoints.starting_model import StartingModel
from holdlight_sidecar.checkpoints.weights import checkpoint_weights, starting_weights
from holdlight_sidecar.engines.vllm_conversion import Converter
from holdlight_sidecar.errors import ReadFailed
from tiny_model import CHAT_TEMPLATE

pytestmark = pytest.mark.slow

UP, QUERY = "model.layers.0.mlp.up_proj.weight", "model.layers.0.self_attn.q_proj"
LORA_B = f"base_model.model.{QUERY}.lora_B.weight"
YARN = {"factor": 4.0, "original_max_position_embeddings": 128}


@pytest.fixture(autouse=True)
def _quick_inspection(monkeypatch):
    families.inspect_in_this_process(monkeypatch)


@pytest.fixture
def saved(tmp_path):
    """Makes a starting model and a checkpoint with a tokenizer, and returns the model and the folder."""

    def save(family="llama", kind="full"):
        start = families.save_start(family, tmp_path / "start")
        save_checkpoint(start, kind, tmp_path / "saved")
        AutoTokenizer.from_pretrained(start).save_pretrained(tmp_path / "saved")
        return StartingModel(str(start)), tmp_path / "saved"

    return save


def without(part):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if part not in name}


def plus(name, *shape):
    return lambda tensors: tensors | {name: torch.zeros(shape)}


@pytest.mark.parametrize(
    ("family", "kind", "edit", "message"),
    [
        ("llama", "full", without(UP), f"lacks {UP}"),
        ("llama", "full", plus(UP, 3, 2), f"wrong shape for {UP}"),
        (
            "llama",
            "full",
            plus(UP.replace("0", "2"), 128, 64),
            "has, unlike the starting model, model.layers.2",
        ),
        ("qwen3", "full", without("lm_head"), "lacks lm_head.weight"),
        ("qwen3_moe", "full", without("1.mlp.experts.3."), "lacks model.layers.1.mlp.experts.3.down_proj"),
        ("qwen3_moe", "resized", without("1.mlp.experts.3."), "lacks model.layers.1.mlp.experts.3.down_proj"),
        (
            "qwen3_moe",
            "in_memory_names",
            without("1.mlp.experts.down"),
            "lacks model.layers.1.mlp.experts.down",
        ),
        ("glm4_moe+mtp", "full", without("layers.1.mlp.gate."), "lacks model.layers.1.mlp.gate"),
        ("gemma3", "full", without("post_layernorm"), "lacks .*vision_tower.*post_layernorm"),
        ("qwen3_5", "text_model", without("A_log"), "lacks .*A_log"),
        ("llama", "attention_lora", without(LORA_B), f"lacks {QUERY}.lora_B"),
        ("llama", "attention_lora", without("layers.1."), "lacks model.layers.1"),
        ("llama", "attention_lora", plus(LORA_B, 5, 4), f"wrong shape for {QUERY}.lora_B"),
        (
            "llama",
            "attention_lora",
            plus(LORA_B.replace("0", "2"), 64, 4),
            "adapts, unlike the starting model",
        ),
        ("llama", "dora", without("0.self_attn.q_proj.lora_magnitude"), "lacks .*lora_magnitude"),
        ("llama", "modules_to_save", without("lm_head"), "lacks .*lm_head"),
        ("qwen3_moe", "all_linear_lora", without("1.mlp.experts"), "lacks model.layers.1.mlp.experts"),
    ],
)
def test_a_save_that_is_not_whole_is_refused(saved, family, kind, edit, message):
    start, folder = saved(family, kind)
    edit_tensors(folder, edit)
    with pytest.raises(ReadFailed, match=message) as refusal:
        checkpoint_weights(start, folder)
    assert refusal.value.reason == "bad_checkpoint"


def test_a_quantized_weight_without_its_scale_is_refused(saved, tmp_path):
    start, _ = saved("qwen3+fp8", "in_memory_names")
    edit_tensors(folder := shutil.copytree(start.folder, tmp_path / "copy"), without(f"{UP}_scale"))
    with pytest.raises(ReadFailed, match=f"lacks {UP}_scale_inv"):
        checkpoint_weights(start, folder)


@pytest.mark.parametrize(
    ("family", "kind", "converted"),
    [
        ("glm4_moe+mtp", "full", False),
        ("gemma4+shared_keys", "full", False),
        ("gemma3", "in_memory_names", False),
        ("qwen3_5", "text_model", False),
        ("gpt_oss+mxfp4", "in_memory_names", False),
        ("mixtral", "resized", False),
        ("mixtral", "in_memory_names", True),
    ],
)
def test_only_another_layout_of_the_values_needs_converting(saved, family, kind, converted):
    assert checkpoint_weights(*saved(family, kind)).needs_conversion == converted


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"model_type": "qwen2"}, "model_type is 'qwen2'"),
        ("config.json", {"rms_norm_eps": 0.5}, "rms_norm_eps is 0.5"),
        (
            "config.json",
            {"max_position_embeddings": 9},
            "max_position_embeddings is 9, and the starting model's is 512",
        ),
        ("config.json", {"rope_parameters": None, "rope_theta": 99}, "rope_parameters is .*99"),
        ("config.json", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4} | YARN}, "yarn"),
        ("config.json", {"rope_scaling": {"type": "yarn"} | YARN}, "yarn"),
        ("adapter_config.json", {"base_model_name_or_path": "someone/else"}, "starts from someone/else"),
    ],
)
def test_another_configuration_is_refused_by_name(saved, file, changes, message):
    start, folder = saved(kind="full" if file == "config.json" else "attention_lora")
    edit_json(folder / file, **changes)
    with pytest.raises(ReadFailed, match=message) as refusal:
        checkpoint_weights(start, folder)
    assert refusal.value.reason == "wrong_model"


def test_a_wrappers_text_configuration_counts(saved):
    start, folder = saved("gemma3")
    edit_json(folder / "config.json", text_config=start.config["text_config"] | {"sliding_window": 4})
    with pytest.raises(ReadFailed, match="sliding_window is 4"):
        checkpoint_weights(start, folder)


def test_other_spellings_and_training_settings_change_nothing(saved):
    start, folder = saved()
    older = {"rope_parameters": None, "rope_theta": 10000, "rope_scaling": {"type": "yarn"} | YARN}
    edit_json(start.folder / "config.json", **older)
    newer = {"rope_type": "yarn", "rope_theta": 1e4} | YARN
    training = {"use_cache": False, "attention_dropout": 0.1, "eos_token_id": [1, 5], "unsloth_version": "1"}
    edit_json(folder / "config.json", rope_parameters=newer, **training)
    (folder / "chat_template.jinja").write_text("{# the same prompts #}" + CHAT_TEMPLATE)
    assert checkpoint_weights(StartingModel(str(start.folder)), folder).stop_token_ids == {1, 5}


@pytest.mark.parametrize("kind", ["full", "attention_lora"])
def test_another_chat_template_is_refused_with_both_prompts(saved, kind):
    start, folder = saved(kind=kind)
    (folder / "chat_template.jinja").write_text("Think first. " + CHAT_TEMPLATE)
    with pytest.raises(ReadFailed, match=r"is 'Think first\. <\|user\|>Hi.*model's is '<\|user\|>Hi"):
        checkpoint_weights(start, folder)


def test_another_vocabulary_is_refused(saved):
    start, folder = saved()
    text = (folder / "tokenizer.json").read_text()
    (folder / "tokenizer.json").write_text(text.replace('"q":', '"é":'))
    with pytest.raises(ReadFailed, match="id for the token 'q' is None"):
        checkpoint_weights(start, folder)


def test_an_adapters_tokenizer_gives_its_end_token_and_added_tokens(saved):
    start, folder = saved(kind="attention_lora")
    tokenizer = AutoTokenizer.from_pretrained(folder, eos_token="<|user|>")
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(folder)
    weights = checkpoint_weights(start, folder)
    assert (weights.stop_token_ids, weights.adds_tokens) == ({1, 4}, False)
    tokenizer.add_tokens(["<answer>"])
    tokenizer.save_pretrained(folder)
    assert checkpoint_weights(start, folder).adds_tokens


def test_a_save_that_names_a_sibling_as_its_origin_is_refused(saved, tmp_path):
    start, folder = saved()
    sibling, own_save = (shutil.copytree(folder, tmp_path / "run" / name) for name in ("sft", "checkpoint-8"))
    for origin in (start.folder, own_save, "/on/another/node", "someone/any"):
        edit_json(folder / "config.json", _name_or_path=str(origin))
        checkpoint_weights(start, folder)
    edit_json(folder / "config.json", _name_or_path=str(sibling))
    with pytest.raises(ReadFailed, match=f"the checkpoint starts from {sibling}"):
        checkpoint_weights(start, folder)


def test_a_sibling_is_far_from_the_start_and_a_trained_model_is_near(saved, tmp_path):
    start, far = saved()
    near = shutil.copytree(start.folder, tmp_path / "near")
    edit_tensors(near, lambda tensors: {name: (1.01 * t).bfloat16() for name, t in tensors.items()})
    near, far = (start.distance_to(checkpoint_weights(start, folder).tensors) for folder in (near, far))
    assert 0 < near < FAR_FROM_START < far


def test_a_merge_in_bfloat16_keeps_updates_that_are_smaller_than_its_steps(saved, tmp_path):
    start, folder = saved(kind="dora")
    edit_json(folder / "adapter_config.json", use_dora=False, lora_alpha=0.02)
    edit_tensors(folder, without("magnitude"))
    base, builder = starting_weights(start), ModelBuilder(start.folder, with_code=False)
    weights = checkpoint_weights(start, folder)
    merged = Converter(base, False, "bfloat16").write(weights, tmp_path / "merged")

    wanted = (
        builder.build(weights, torch.float32)
        .get_base_model()
        .get_submodule(QUERY)
        .get_delta_weight("default")
    )
    before, after = (
        dict(mapped_tensors(each.tensors))[f"{QUERY}.weight"].bfloat16() for each in (base, merged)
    )

    def share_kept(result):
        return ((result.float() - before.float()) * wanted).sum() / wanted.square().sum()

    assert share_kept((before + wanted).bfloat16()) < 0.7
    assert share_kept(after).item() == pytest.approx(1, abs=0.1)
