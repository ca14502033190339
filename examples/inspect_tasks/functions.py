"""Code execution: the model writes a Python function, and its test is run in Inspect's sandbox.

The task asks for Docker. `inspect_options = { sandbox = "local" }` runs the code with no isolation at all.
"""

import re

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import Score, accuracy, scorer
from inspect_ai.solver import generate
from inspect_ai.util import sandbox

FUNCTIONS = {
    "add(a, b) that returns the sum of two numbers": "add(2, 3) == 5",
    "square(x) that returns x squared": "square(-4) == 16",
    "is_even(n) that returns whether n is even": "is_even(4) and not is_even(7)",
    "reverse(text) that returns the text backwards": "reverse('abc') == 'cba'",
    "largest(numbers) that returns the largest in a list": "largest([3, 9, 2]) == 9",
    "factorial(n) that returns n factorial": "factorial(5) == 120",
    "count_vowels(text) that returns the number of vowels": "count_vowels('banana') == 3",
    "median(numbers) that returns the median of a list": "median([4, 1, 3, 2]) == 2.5",
}


@scorer(metrics=[accuracy()])
def passes_test():
    async def score(state, target):
        reply = state.output.completion
        block = re.search(r"```(?:python)?\n(.*?)(?:```|\Z)", reply, re.DOTALL)
        program = f"{block[1] if block else reply}\nassert {target.text}\nprint('passed')"
        try:
            result = await sandbox().exec(["python3", "-c", program], timeout=30)
        except TimeoutError:  # the model's fault; any other error is the sandbox's, and is unscorable
            return Score(value=0.0)
        return Score(value=float(result.success and result.stdout.endswith("passed\n")))

    return score


@task
def functions():
    return Task(
        dataset=[Sample(f"Write a Python function {job}.", target=test) for job, test in FUNCTIONS.items()],
        solver=generate(),
        scorer=passes_test(),
        sandbox="docker",
    )
