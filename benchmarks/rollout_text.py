"""Rollouts for the logging benchmarks: new text in the words of GSM8K, so that none compresses by repeating.

Each word follows the last as often as it does in GSM8K's test set, and every digit is drawn afresh.
"""

import json
import re
from collections.abc import Iterator

import numpy as np

from harness import GSM8K

GROUP = 8
SYSTEM = "Think step by step, and end with the answer after ####."


def texts(field: str, count: int, size: int, seed: int) -> list[str]:
    """`count` texts of about `size` bytes, in the manner of GSM8K's questions or answers."""
    chance = np.random.default_rng(seed)
    source = " ".join(json.loads(line)[field] for line in GSM8K.read_text().splitlines())
    spelled = re.findall(r"\S+\s*", re.sub(r"\d", "0", source))
    words, ids = np.unique(np.array(spelled, object), return_inverse=True)
    followers = np.roll(ids, -1)[np.argsort(ids, kind="stable")]
    counts = np.bincount(ids)
    firsts = np.cumsum(counts) - counts
    drawn = [chance.choice(ids, count)]
    for _ in range(round(size * len(spelled) / len(source)) - 1):
        drawn.append(followers[firsts[drawn[-1]] + chance.integers(counts[drawn[-1]])])
    joined = bytearray("\0".join(map("".join, words[np.array(drawn).T].tolist())).encode())
    characters = np.frombuffer(joined, np.uint8)
    digits = characters == ord("0")
    characters[digits] += chance.integers(10, size=digits.sum(), dtype=np.uint8)
    return joined.decode().split("\0")


def steps(count: int, batch: int, *, chat: bool = False, size: int = 1400) -> Iterator[dict]:
    """The columns of each step: groups of eight completions to a prompt, `size` bytes of text a rollout."""
    at_once = max(1, 20_000 // batch)
    for first in range(0, count, at_once):
        rows = min(at_once, count - first) * batch
        questions = texts("question", rows // GROUP, size // 5, first)
        completions = texts("answer", rows, size - size // 5, first)
        rewards = np.random.default_rng(first).random(rows).round(2).tolist()
        prompts = [questions[row // GROUP] for row in range(rows)]
        if chat:
            prompts = [
                [{"role": "system", "content": SYSTEM}, {"role": "user", "content": each}] for each in prompts
            ]
        for start in range(0, rows, batch):
            taken = slice(start, start + batch)
            yield {"prompts": prompts[taken], "completions": completions[taken], "rewards": rewards[taken]}
