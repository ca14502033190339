"""What the prompt-search examples share: a small local model, and sums for it to do."""

import csv
import os
import random
import re
from functools import cache
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = os.environ.get("EXAMPLE_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
ANSWER_TOKENS, PROPOSAL_TOKENS = 14, 16
SEED_PROMPT = "You are a teacher. Explain your reasoning before you give the answer."


def frozen_sums() -> list[dict[str, str]]:
    with Path(__file__).with_name("sums.csv").open() as file:
        return list(csv.DictReader(file))


def training_sums() -> list[dict[str, str]]:
    """None of them is frozen."""
    sums = [
        {"prompt": f"What is {a} + {b}?", "answer": str(a + b)}
        for a in range(2, 40)
        for b in range(2, min(a, 19) + 1)
    ]
    random.Random(1).shuffle(sums)
    frozen = frozen_sums()
    return [each for each in sums if each not in frozen]


def is_right(reply: str, answer: str) -> bool:
    return re.findall(r"\d+", reply)[-1:] == [answer]


def chat(system: str, questions: list[str]) -> list[str]:
    """Greedy, as the sidecar reads it."""
    turns = [[{"role": "system", "content": system}, {"role": "user", "content": each}] for each in questions]
    return _generate(turns, max_new_tokens=ANSWER_TOKENS, do_sample=False)


def propose(request: str) -> str:
    """Sampled, so that seeds part. A model this small writes an instruction only if one is begun for it."""
    opening = "Keep it short and"
    turns = [{"role": "user", "content": request}, {"role": "assistant", "content": opening}]
    [rest] = _generate([turns], max_new_tokens=PROPOSAL_TOKENS, do_sample=True, temperature=1.0)
    return re.split(r"(?<=[.!:])\s|\n", opening + rest)[0]


@cache
def _loaded():
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    return tokenizer, AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def _generate(conversations: list[list[dict[str, str]]], **sampling: object) -> list[str]:
    tokenizer, model = _loaded()
    begun = conversations[0][-1]["role"] == "assistant"
    inputs = tokenizer.apply_chat_template(
        conversations,
        add_generation_prompt=not begun,
        continue_final_message=begun,
        padding=True,
        return_tensors="pt",
    )
    output = model.generate(**inputs, **sampling)
    return tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
