"""One grader, in its own process. Whatever the grader does, the outcome is a score or a fault."""

import inspect
import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.sets.case import Case, Grade, Unscorable
from holdlight_sidecar.sets.graders import builtin
from holdlight_sidecar.sets.graders.user import UserGrader

if TYPE_CHECKING:
    import asyncio

_PLAIN = {"exact": builtin.exact, "numeric": builtin.numeric, "choice": builtin.choice}


class Worker:
    """A worker loads the grader that `spec` names, and grades batches with it."""

    def __init__(self, spec: str) -> None:
        self._identity, self._is_async = f"{spec}/{builtin.VERSION}", False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._score: Callable[[Case, str], object]
        if spec in _PLAIN:
            self._score = builtin.trying_own_answers(_PLAIN[spec])
        elif spec == "math":
            from importlib.metadata import version

            from holdlight_sidecar.sets.graders import mathematics  # SymPy is slow to import.

            mathematics.warm_up()
            self._score = builtin.trying_own_answers(mathematics.math)
            self._identity += f"/math-verify {version('math-verify')}"
        elif spec.startswith("regex:") and spec != "regex:":
            self._score = builtin.regex(spec.removeprefix("regex:"))
        elif ":" in spec.strip(":"):
            self._score = grader = UserGrader(spec)
            self._identity, self._is_async = grader.identity, grader.is_async
        else:
            raise InputError(
                f"no grader {spec!r}; choose exact, numeric, math, choice, judge, regex:PATTERN, "
                "module:function or path.py:function"
            )

    def describe(self) -> tuple[str, bool]:
        """The identity, and whether the items of a batch are graded at the same time."""
        return self._identity, self._is_async

    def grade(self, items: Sequence[tuple[Case, str]]) -> Iterator[tuple[int, Grade]]:
        """Each item's position and outcome, as soon as it is known."""
        waiting = {}
        for position, (case, completion) in enumerate(items):
            try:
                result = self._score(case, completion)
                if inspect.isawaitable(result):
                    waiting[position] = result
                    continue
                outcome = _outcome(result)
            except Exception as error:
                outcome = _fault(error)
            yield position, outcome
        if waiting:
            yield from self._await(waiting)

    def _await(self, waiting: dict[int, Any]) -> Iterator[tuple[int, Grade]]:
        import asyncio

        # One loop for the worker's life, because clients that the grader keeps are bound to it.
        loop = self._loop = self._loop or asyncio.new_event_loop()
        tasks = {asyncio.ensure_future(result, loop=loop): position for position, result in waiting.items()}
        while tasks:
            done, _ = loop.run_until_complete(asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))
            for task in done:
                try:
                    outcome = _outcome(task.result())
                except (Exception, asyncio.CancelledError) as error:
                    outcome = _fault(error)
                yield tasks.pop(task), outcome


def _outcome(result: Any) -> Grade:
    if isinstance(result, Grade):
        return result
    if hasattr(result, "tolist"):
        result = result.tolist()
    if isinstance(result, list | tuple) and len(result) == 1:  # TRL's batch of one.
        result = result[0]
    if isinstance(result, dict) and "score" in result:  # verl's scores with details.
        result = result["score"]
    if result is None:
        return Grade(None, "the grader returned None")
    if not hasattr(result, "__float__"):
        return Grade(None, f"the grader returned a {type(result).__name__}, not a number")
    score = float(result)
    return Grade(score) if math.isfinite(score) else Grade(None, f"the grader returned {score}")


def _fault(error: BaseException) -> Grade:
    if isinstance(error, Unscorable):
        return Grade(None, str(error))
    # An exception's message may quote the case, so the fault gives only its type and its place.
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if Path(frame.filename).parent != Path(__file__).parent]
    frame = [one for one in theirs if one.filename == theirs[0].filename][-1] if theirs else frames[-1]
    return Grade(
        None, f"the grader raised {type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
    )
