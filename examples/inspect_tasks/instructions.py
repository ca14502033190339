"""Instruction following in the manner of IFEval: code checks each reply against its prompt's constraints."""

import json

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import Score, accuracy, scorer
from inspect_ai.solver import generate

TOPICS = ["the sea", "a bicycle", "winter", "bread", "a library", "the moon"]


def is_json(reply):
    try:
        json.loads(reply)
    except ValueError:
        return False
    return True


CONSTRAINTS = {
    "Use no commas.": lambda reply: "," not in reply,
    "Use at most 20 words.": lambda reply: len(reply.split()) <= 20,
    "Write only in lower case.": str.islower,
    "Include the word quiet.": lambda reply: "quiet" in reply.lower(),
    "Reply with JSON and nothing else.": is_json,
}


@scorer(metrics=[accuracy()])
def follows_constraint():
    async def score(state, target):
        reply = state.output.completion.strip()
        return Score(value=float(bool(reply) and CONSTRAINTS[target.text](reply)))

    return score


@task
def instructions():
    return Task(
        dataset=[
            Sample(f"Write one sentence about {topic}. {constraint}", target=constraint)
            for topic in TOPICS
            for constraint in CONSTRAINTS
        ],
        solver=generate(),
        scorer=follows_constraint(),
    )
