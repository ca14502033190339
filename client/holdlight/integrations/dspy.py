"""What the GEPA callback needs to know of a DSPy program: its `evaluate`, `render` and `cost`."""

import hashlib
import json
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from operator import is_not
from typing import Any

import dspy
from dspy.utils.exceptions import AdapterParseError

from holdlight.integrations.gepa import Candidate, Scores


def scores_of(
    program: Any,
    held_out: Sequence[Any],
    metric: Callable[..., Any],
    *,
    failure_score: float = 0.0,
    num_threads: int | None = None,
) -> Callable[[Candidate], Scores]:
    """Runs the whole program, with a candidate's instructions, on examples that the search never sees.

    An answer that DSPy cannot parse gets `failure_score`. Any other error leaves its case unscorable.
    """
    examples = {_case_id(example): example for example in held_out}

    def evaluate(candidate: Candidate) -> Scores:
        instructed = _instructed(program, candidate)

        def score(example: Any) -> float:
            try:
                prediction = instructed(**example.inputs())
            except AdapterParseError:
                return failure_score
            result = metric(example, prediction, None, None, None)
            return float(result["score"] if isinstance(result, dict) else result)

        parallel = dspy.Parallel(
            num_threads, max_errors=len(examples), access_examples=False, disable_progress_bar=True
        )
        return dict(zip(examples, parallel([(score, each) for each in examples.values()]), strict=True))

    return evaluate


def system_message_of(program: Any) -> Callable[[Candidate], str]:
    """The system message that DSPy sends. The user's turn is the frozen set's to supply."""
    # Private, but the default adapter differs between releases, and a guess would be silently wrong.
    from dspy.adapters.utils import _get_adapter

    predictors = program.predictors()
    if len(predictors) != 1 or predictors[0].demos:
        raise ValueError("only one predictor with no demos is a system message; use evaluate=scores_of(...)")

    def render(candidate: Candidate) -> str:
        [predictor] = _instructed(program, candidate).predictors()
        return str(_get_adapter().format_system_message(predictor.signature))

    return render


def cost_of(*models: Any) -> Callable[[], float]:
    """What DSPy reckons these language models have cost, without the answers that came from its cache."""
    distinct = {id(model): model for model in models}
    counted_to: dict[int, object] = {}
    total = 0.0

    def spent() -> float:
        nonlocal total
        # A history is capped, so it cannot be summed afresh.
        for key, model in distinct.items():
            calls = list(takewhile(partial(is_not, counted_to.get(key)), model.history[::-1]))
            if calls:
                counted_to[key] = calls[0]
                total += sum(call["cost"] or 0.0 for call in calls if call["usage"])
        return total

    return spent


def _instructed(program: Any, candidate: Candidate) -> Any:
    copy = program.deepcopy()
    predictors = dict(copy.named_predictors())
    for name, instructions in candidate.items():
        if name not in predictors:
            raise ValueError(f"the program has no predictor {name!r}; write an evaluate= of your own")
        predictors[name].signature = predictors[name].signature.with_instructions(instructions)
    return copy


def _case_id(example: Any) -> str:
    content = json.dumps(example.toDict(), sort_keys=True, default=str)
    return hashlib.sha256(content.encode()).hexdigest()[:16]
