"""Tiny random models of many families, and the saves that trainers make of them."""

import json
import re
from contextlib import contextmanager
from dataclasses import dataclass, field
from pkgutil import resolve_name
from types import SimpleNamespace

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from tiny_model import save_tiny_tokenizer

SHAPE = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 2,
    "eos_token_id": 1,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
SHARED_EXPERTS = EXPERTS | {"n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
# vLLM's CPU kernel for latent attention is built for these sizes alone.
LATENT = {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "head_dim": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "q_lora_rank": 32,
    "num_key_value_heads": 2,
}
SLIDING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
MULTIMODAL_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "rope_parameters": MULTIMODAL_ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25},
}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
QWEN_VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "depth": 1,
    "num_heads": 1,
    "out_hidden_size": 64,
    "num_position_embeddings": 4,
    "deepstack_visual_indexes": [],
}
GEMMA4 = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "global_head_dim": 64,
    "vocab_size_per_layer_input": 128,
    "hidden_size_per_layer_input": 32,
}
ATTENTION = r".*model\.layers.*attn\.(q|k|v|qkv|o)_proj"


@dataclass(frozen=True)
class Family:
    """What a model type needs beyond SHAPE. One with a vision encoder is a wrapper round a text model."""

    text: dict = field(default_factory=dict)
    vision: dict | None = None


FAMILIES = {
    "llama": Family({"tie_word_embeddings": True}),
    "mistral": Family(),
    "qwen2": Family(),
    "qwen3": Family(),
    "phi3": Family(),
    "olmo2": Family(),
    "olmo3": Family(SLIDING),
    "granite": Family(),
    "smollm3": Family(),
    "gemma2": Family(SLIDING | {"attn_logit_softcapping": None}),
    "gemma3_text": Family(SLIDING),
    "gemma4_text": Family(GEMMA4),
    "glm4": Family(),
    "qwen3_moe": Family(EXPERTS | {"num_experts": 4}),
    "mixtral": Family({"num_local_experts": 4}),
    "gpt_oss": Family(SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "glm4_moe": Family(SHARED_EXPERTS),
    "deepseek_v3": Family(SHARED_EXPERTS | LATENT | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}),
    "qwen3_5": Family(LINEAR_ATTENTION, QWEN_VISION),
    "qwen3_vl": Family({"rope_parameters": MULTIMODAL_ROPE | {"mrope_section": [6, 5, 5]}}, QWEN_VISION),
    "gemma3": Family(SLIDING, VISION | {"image_size": 32, "patch_size": 2}),
    "gemma4": Family(
        GEMMA4, VISION | {"num_key_value_heads": 1, "head_dim": 32, "position_embedding_size": 8}
    ),
    "mistral3": Family({"model_type": "mistral"}, VISION | {"image_size": 28, "head_dim": 32}),
}


def load(folder):
    """As a trainer loads it."""
    is_wrapper = "text_config" in json.loads((folder / "config.json").read_text())
    auto = transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder, dtype=torch.float32).float()


def save_start(name, folder):
    """A starting model with a tokenizer. `family+way` names one of the ways in PUBLISHED."""
    name, _, published = name.partition("+")
    family, text = FAMILIES[name], SHAPE | FAMILIES[name].text
    settings = {"text_config": text, "vision_config": dict(family.vision)} if family.vision else text
    auto = transformers.AutoModelForImageTextToText if family.vision else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    trained(auto.from_config(transformers.AutoConfig.for_model(name, **settings))).save_pretrained(folder)
    save_tiny_tokenizer(folder)
    if published:
        PUBLISHED[published](folder)
    return folder


def trained(model):
    """Moves every trainable weight far, biases and norms too, so that each one shows in the output."""
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.requires_grad or (name.endswith("correction_bias") and not hasattr(model, "peft_config")):
            tensor.data += 0.1 * torch.randn_like(tensor)
    return model.eval()


def edit_tensors(folder, edit):
    [file] = folder.glob("*.safetensors")
    save_file({name: t.clone() for name, t in edit(load_file(file)).items()}, file, {"format": "pt"})


def edit_json(file, **changes):
    """A change to None removes the key."""
    content = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({k: v for k, v in content.items() if v is not None or k not in changes}))


def _with_prediction_layer(folder):
    def add(tensors):
        last = {
            name.replace("layers.1.", "layers.2."): t for name, t in tensors.items() if "layers.1." in name
        }
        return tensors | last

    edit_tensors(folder, add)
    edit_json(folder / "config.json", num_nextn_predict_layers=1)


def _with_shared_keys(folder):
    def add(tensors):
        keys = {name: t for name, t in tensors.items() if re.search(r"language_model.*attn\.[kv]_", name)}
        moved = {
            re.sub(r"layers\.(\d)", lambda n: f"layers.{int(n[1]) + 2}", name): t for name, t in keys.items()
        }
        assert not moved.keys() & tensors.keys()
        return tensors | moved

    edit_tensors(folder, add)


def _as_fp8(folder):
    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            blocks = [size // 32 for size in tensors[name].shape]
            tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.full(blocks, 1 / 64)
        return tensors

    edit_tensors(folder, quantize)
    method = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
    edit_json(folder / "config.json", quantization_config=method)


def _as_mxfp4(folder):
    def quantize(tensors):
        for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
            experts, inputs, outputs = tensors.pop(name).shape
            shape = (experts, outputs, inputs // 32)
            tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.full(shape, 122, dtype=torch.uint8)
        return tensors

    edit_tensors(folder, quantize)
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    edit_json(
        folder / "config.json", quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": kept}
    )


PUBLISHED = {
    "mtp": _with_prediction_layer,
    "shared_keys": _with_shared_keys,
    "fp8": _as_fp8,
    "mxfp4": _as_mxfp4,
}


def _resized(model):
    model.resize_token_embeddings(SHAPE["vocab_size"] + 3, mean_resizing=False)
    return model


def _untied(model):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    return model


def _lora(model, **options):
    options = {"r": 4, "lora_alpha": 8, "target_modules": ATTENTION} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options))


def _text_model(start):
    return transformers.AutoModelForCausalLM.from_pretrained(start, dtype=torch.float32)


# How a trainer sets up the model that it trains, from the starting model's folder.
TRAINED_AS = {
    "full": load,
    "in_memory_names": load,
    "resized": lambda start: _resized(load(start)),
    "untied": lambda start: _untied(load(start)),
    "text_model": _text_model,
    "text_model_lora": lambda start: _lora(_text_model(start)),
    "attention_lora": lambda start: _lora(load(start)),
    "all_linear_lora": lambda start: _lora(load(start), target_modules="all-linear"),
    "rslora": lambda start: _lora(load(start), use_rslora=True, r=12),
    "rank_pattern": lambda start: _lora(load(start), rank_pattern={"q_proj": 8}, alpha_pattern={"o_proj": 2}),
    "dora": lambda start: _lora(load(start), use_dora=True),
    "pissa": lambda start: _lora(load(start), init_lora_weights="pissa"),
    "modules_to_save": lambda start: _lora(load(start), modules_to_save=["lm_head", "input_layernorm"]),
    "embedding_lora": lambda start: _lora(load(start), target_modules=["embed_tokens", "lm_head", "q_proj"]),
    "trainable_tokens": lambda start: _lora(load(start), trainable_token_indices=list(range(6, 12))),
    "resized_lora": lambda start: _lora(_resized(load(start)), modules_to_save=["embed_tokens", "lm_head"]),
}


def save_checkpoint(start, kind, folder, seed=1):
    """Returns the model that was saved."""
    torch.manual_seed(seed)
    model = trained(TRAINED_AS[kind](start))
    if kind == "in_memory_names":
        # As exports of sharded training do: the state as it stands, with experts fused and nothing renamed.
        model.config.save_pretrained(folder)
        save_file({name: t.clone() for name, t in model.state_dict().items()}, folder / "model.safetensors")
    else:
        model.save_pretrained(folder)
    return model


@torch.no_grad()
def log_probabilities(model, tokens):
    """For each position, of every token that could come next."""
    return model(input_ids=torch.tensor([tokens])).logits[0].float().log_softmax(-1)


def inspect_in_this_process(monkeypatch):
    """Saves each inspection the seconds that a child process takes to import transformers."""

    @contextmanager
    def child(target, *args, env):
        inspector = resolve_name(target)(*args)
        yield SimpleNamespace(call=lambda method, *args, timeout: getattr(inspector, method)(*args))

    monkeypatch.setattr("holdlight_sidecar.checkpoints.weights.Child", child)
