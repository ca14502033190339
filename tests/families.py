"""Tiny random models of many families, and the saves that trainers make of them."""

import json
import shutil
from dataclasses import dataclass, field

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
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


@dataclass(frozen=True)
class Family:
    """What a model type needs beyond SHAPE. One with a vision encoder is a wrapper round a text model."""

    text: dict = field(default_factory=dict)
    vision: dict | None = None
    dtype: str = "float32"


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


def auto_class(name):
    return (
        transformers.AutoModelForImageTextToText
        if FAMILIES[name].vision
        else transformers.AutoModelForCausalLM
    )


def save_start(name, folder):
    """A starting model of this family, with a tokenizer."""
    family, text = FAMILIES[name], SHAPE | FAMILIES[name].text
    settings = {"text_config": text, "vision_config": dict(family.vision)} if family.vision else text
    torch.manual_seed(0)
    model = auto_class(name).from_config(transformers.AutoConfig.for_model(name, **settings))
    trained(model, seed=0).save_pretrained(folder)
    save_tiny_tokenizer(folder)
    return folder


def trained(model, seed):
    """Moves every trainable weight far, biases and norms too, so that each one shows in the output."""
    torch.manual_seed(seed)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.requires_grad or (
            name.endswith("score_correction_bias") and not hasattr(model, "peft_config")
        ):
            tensor.data += 0.1 * torch.randn_like(tensor)
    return model.eval()


def with_lora(model, seed, **options):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    options = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | options
    return trained(get_peft_model(model, LoraConfig(**options)), seed)


def save_in_memory_names(model, folder):
    """As FSDP exports do: the state as it stands, with experts fused and nothing renamed."""
    model.config.save_pretrained(folder)
    save_file(
        {name: tensor.clone() for name, tensor in model.state_dict().items()}, folder / "model.safetensors"
    )


def edited(source, target, tensors=None, config=None, file="model.safetensors"):
    """A copy of a save, with its tensors or its configuration passed through a function."""
    shutil.copytree(source, target)
    if tensors:
        save_file(tensors(load_file(source / file)), target / file, {"format": "pt"})
    if config:
        path = target / ("config.json" if file.startswith("model") else "adapter_config.json")
        path.write_text(json.dumps(config(json.loads(path.read_text()))))
    return target


@torch.no_grad()
def log_probabilities(model, tokens):
    """For each position, of every token that could come next."""
    return model(input_ids=torch.tensor([tokens])).logits[0].float().log_softmax(-1)
