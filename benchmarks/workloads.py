"""Prompts, rewards and checkpoints for the benchmarks that run a model."""

import json
import random
from collections.abc import Iterable
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = "Tell a long story, and then answer this. "


def write_sums(path: Path, cases: int, worked_examples: int = 0, long_share: float = 0) -> Path:
    """Distinct sums. Each worked example adds about 11 tokens to the system prompt that they share.

    `long_share` of them ask for a story first, which gives the lengths a long tail.
    """
    chance = random.Random(0)
    pairs = random.Random(cases).sample([(a, b) for a in range(2, 60) for b in range(2, 30)], cases)
    system = "Be brief." + "".join(f"\n{60 + n} + {10 + n} = {70 + 2 * n}" for n in range(worked_examples))
    rows = (
        {
            "prompt": [
                {"role": "system", "content": system},
                {
                    "role": "user",
                    "content": f"{STORY if chance.random() < long_share else ''}What is {a} + {b}?",
                },
            ],
            "answer": str(a + b),
        }
        for a, b in pairs
    )
    return write_rows(path, rows)


def write_rows(path: Path, rows: Iterable[dict]) -> Path:
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def read_rows(path: Path | str) -> list[dict]:
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def vowel_share(completions: list[list[dict]], **_: object) -> list[float]:
    """Differs between any two completions, and a model with random weights can learn it."""
    texts = (messages[-1]["content"] for messages in completions)
    return [sum(map(text.count, "aeiou")) / max(1, len(text)) for text in texts]


def save_with_random_weights(model: str, folder: Path, **shape: int) -> str:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model, **shape)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return str(folder)


def save_nearby_checkpoints(model: str, folder: Path, count: int, update: float = 2e-5) -> list[Path]:
    """The model a few small updates on, saved in float32 as a trainer would."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    policy = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).requires_grad_(False)
    folders = [folder / f"checkpoint-{number}" for number in range(count)]
    for each in folders:
        for weight in policy.parameters():
            weight += update * torch.randn_like(weight)
        policy.save_pretrained(each)
        AutoTokenizer.from_pretrained(model).save_pretrained(each)
    return folders


def save_adapters(model: str, folder: Path, count: int, rank: int = 16) -> list[Path]:
    """LoRA adapters on every linear layer, each a little off the model in its own direction."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    lora = LoraConfig(r=rank, target_modules="all-linear")
    policy = get_peft_model(AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), lora)
    folders = [folder / f"adapter-{number}" for number in range(count)]
    for each in folders:
        for name, weight in policy.named_parameters():
            if "lora_B" in name:
                weight.data.normal_(0, 1e-3)
        policy.save_pretrained(each)
    return folders
