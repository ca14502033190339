"""Tiny models whose output depends on every weight, and ways to damage their checkpoints."""

import json
import shutil
from importlib.util import find_spec

import pytest

from tiny_model import save_tiny_model

ENGINES = [
    "transformers",
    pytest.param(
        "vllm",
        marks=[pytest.mark.vllm, pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")],
    ),
]
SMALL_CACHE = {"kv_cache_memory_bytes": 2**26}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A starting model, another of its shape, and a LoRA adapter on the first."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    root = tmp_path_factory.mktemp("models")
    for seed, name in enumerate(["start", "other"]):
        save_tiny_model(root / name, seed, initializer_range=0.3)
    torch.manual_seed(0)
    lora = LoraConfig(r=4, lora_alpha=32, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(root / "start"), lora).save_pretrained(
        root / "adapter"
    )
    return root


def edited_copy(source, target, edit, file="model.safetensors"):
    from safetensors.numpy import load_file, save_file

    shutil.copytree(source, target)
    save_file(edit(load_file(target / file)), target / file, {"format": "pt"})
    return target


def greedy(folder, prompts, max_tokens, adapter=None):
    """What plain transformers says, one prompt at a time."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    model = PeftModel.from_pretrained(model, adapter) if adapter else model
    texts = []
    for prompt in prompts:
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
        texts.append(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
    return texts


def write_frozen(path, prompts, answers):
    rows = (
        {"id": f"case-{n}", "prompt": p, "answer": a}
        for n, (p, a) in enumerate(zip(prompts, answers, strict=True))
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
