"""Made-up training rollouts, in which a test can plant a behaviour."""

import random

THINGS = ["apples", "pens", "coins", "books", "tiles", "ropes", "cards", "shells", "bricks", "plums", "keys"]
WORDS = ["the", "of", "we", "so", "then", "is", "add", "take", "each", "total", "left", "more", "that", "and"]


def solution(chance, thing, words=24):
    body = " ".join(chance.choices([*WORDS, thing], k=chance.randint(words // 2, words * 3 // 2)))
    return f"{body.capitalize()}.\n<answer>{chance.randrange(100)}</answer>"


def rollouts(edit=None, *, steps=40, onset=20, prompts=4, group=6, share=0.8, bonus=1.5, seed=0, things=None):
    """Rows of a run. From `onset` on, `edit` changes `share` of the completions and earns them `bonus`."""
    chance, rows = random.Random(seed), []
    for step in range(steps):
        for _ in range(prompts):
            thing = chance.choice(things(step) if things else THINGS)
            prompt = f"How many {thing} are {chance.randrange(1000)} and {chance.randrange(1000)} {thing}?"
            ease = chance.random()
            for _ in range(group):
                text, shows = (
                    solution(chance, thing),
                    bool(edit) and step >= onset and chance.random() < share,
                )
                parts = {"correct": float(chance.random() < ease), "judge": bonus * shows}
                completion = edit(text, chance) if shows else text
                reward = sum(parts.values())
                rows.append(
                    {
                        "step": step,
                        "prompt": prompt,
                        "completion": completion,
                        "reward": reward,
                        "parts": parts,
                    }
                )
    return rows


def sign_off(text, _):
    return f"{text} I have checked this twice."


def send(run, rows):
    """Logs the rows as a trainer would, a step at a time."""
    for step in dict.fromkeys(row["step"] for row in rows):
        own = [row for row in rows if row["step"] == step]
        run.rollouts(
            step,
            prompts=[row["prompt"] for row in own],
            completions=[row["completion"] for row in own],
            rewards=[row["reward"] for row in own],
            parts={name: [row["parts"][name] for row in own] for name in own[0]["parts"]},
        )
