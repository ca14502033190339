"""An agent task: two questions in turn, with a tool that adds. An episode is right if its last answer is."""

import random

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageUser
from inspect_ai.scorer import match
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import tool


@tool
def add():
    async def execute(a: int, b: int):
        """Add two numbers.

        Args:
            a: The first number.
            b: The second number.
        """
        return a + b

    return execute


@solver
def follow_up():
    async def solve(state, generate):
        state.messages.append(ChatMessageUser(content=f"Now add {state.metadata['then']}."))
        return await generate(state)

    return solve


@task
def calculator(cases: int = 80):
    draw = random.Random(0)
    held_out = [(a, b) for a in range(100, 300) for b in range(100, 300) if (a + b) % 7 == 0]
    numbers = [(a, b, draw.randrange(100, 300)) for a, b in draw.sample(held_out, cases)]
    return Task(
        dataset=[
            Sample(f"What is {a} + {b}?", target=str(a + b + c), metadata={"then": c}) for a, b, c in numbers
        ],
        solver=[use_tools(add()), generate(), follow_up()],
        scorer=match(numeric=True),
        message_limit=12,
    )
