"""Grading in killable worker processes, with a time limit for each completion."""

import os
import re
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from itertools import islice
from pathlib import Path
from typing import Protocol

from holdlight_sidecar.child import Child, ChildDied, ChildError, ChildTimeout
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.inputs.cells import batched
from holdlight_sidecar.sets.case import Case
from holdlight_sidecar.sets.case import Grade as Grade
from holdlight_sidecar.sets.graders.accepted import accepted_answers, listed_answers
from holdlight_sidecar.sets.graders.builtin import expected_numbers

BUILT_IN = ("exact", "numeric", "choice", "math")

_WORKER = "holdlight_sidecar.sets.graders.worker:Worker"
_START_SECONDS = 300.0  # A judge may load a model.
_BATCH = 32
# Cached bytecode can hide an edit; a fixed hash seed keeps a grader that iterates over a set repeatable.
_WORKER_ENV = {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONHASHSEED": "0"}


class Graders(Protocol):
    """Graders are whatever grades a batch: a pool of processes, or a model that judges."""

    identity: str

    def grade(self, items: Sequence[tuple[Case, str]]) -> list[Grade]:
        """A grade for each (case, completion), in order. One thread calls this at a time."""

    def close(self) -> None: ...


class GraderPool(AbstractContextManager["GraderPool"]):
    """A grader pool runs one grader in worker processes, which it starts at once.

    What a grader prints may quote cases, so it is discarded.
    """

    def __init__(self, spec: str, *, workers: int = 1, timeout: float = 10.0) -> None:
        self._spec, self._timeout = spec, timeout
        self._closed = False
        self._restarting = threading.Lock()
        self._children = [self._spawn() for _ in range(workers)]
        self._threads = ThreadPoolExecutor(workers, thread_name_prefix="grader")
        try:
            described = [child.call("describe", timeout=_START_SECONDS) for child in self._children]
        except BaseException as error:
            self.close()
            if isinstance(error, ChildError):
                raise InputError(f"grader {spec}: did not start ({error}); check that it imports") from None
            raise
        self.identity: str = described[0][0]
        """Changes when the grader's behaviour can: a built-in's version, or a hash of the user's source."""
        self._concurrent: bool = described[0][1]

    def grade(self, items: Sequence[tuple[Case, str]]) -> list[Grade]:
        grades: dict[int, Grade] = {}
        size = max(1, min(_BATCH, -(-len(items) // len(self._children))))
        batches = deque(batched(range(len(items)), size))

        def drain(slot: int) -> None:
            while not self._closed:
                try:
                    batch = batches.popleft()
                except IndexError:
                    return
                batches.extend(self._grade_batch(slot, batch, items, grades))

        if not self._closed:
            list(self._threads.map(drain, range(len(self._children))))
        if self._closed:
            raise ChildDied("the graders were stopped")
        return [grades[index] for index in range(len(items))]

    def close(self) -> None:
        """Safe from any thread. A `grade` in progress raises ChildDied: a stop is not a grader's fault."""
        with self._restarting:
            self._closed = True
        for child in self._children:
            child.kill()
        self._threads.shutdown(wait=False)

    def __exit__(self, *_: object) -> None:
        self.close()

    def _spawn(self) -> Child:
        return Child(_WORKER, self._spec, env=_WORKER_ENV, output=Path(os.devnull))

    def _grade_batch(
        self, slot: int, batch: list[int], items: Sequence[tuple[Case, str]], grades: dict[int, Grade]
    ) -> list[list[int]]:
        """Fills in `grades`, and returns the batches to try again."""
        if not self._children[slot].alive and (problem := self._restart(slot)):
            grades.update(dict.fromkeys(batch, Grade(None, problem)))
            return []
        try:
            chosen = [items[index] for index in batch]
            for position, grade in self._children[slot].stream("grade", chosen, timeout=self._timeout):
                grades[batch[position]] = grade
        except ChildError as error:
            self._children[slot].kill()
            left = [index for index in batch if index not in grades]
            if self._concurrent and len(left) > 1:
                return [[index] for index in left]  # Any of them may be to blame.
            if isinstance(error, ChildTimeout):
                fault = f"the grader took over {self._timeout:g} s"
            else:
                fault = (
                    f"the grader crashed: {error}" if isinstance(error, ChildDied) else "the grader failed"
                )
            grades.update(dict.fromkeys(left[:1], Grade(None, fault)))
            return [left[1:]] if left[1:] else []
        return []

    def _restart(self, slot: int) -> str | None:
        self._children[slot].kill()
        with self._restarting:
            if not self._closed:
                self._children[slot] = self._spawn()
        try:
            if self._children[slot].call("describe", timeout=_START_SECONDS)[0] == self.identity:
                return None
        except (ChildError, InputError):
            return "the grader no longer starts"
        self._children[slot].kill()
        return "the grader's source changed; restart the sidecar to read under the new one"


def is_built_in(graders: Graders) -> bool:
    """Whether these are `exact`, `numeric`, `choice` or `math`. A user's function has a longer hash."""
    return re.fullmatch(rf"({'|'.join(BUILT_IN)})/\d{{1,3}}(/.*)?", graders.identity) is not None


def ungradable(cases: Sequence[Case], graders: Graders) -> dict[str, str]:
    """The reason, by case id, for each case whose own answer fails a built-in grader.

    Every completion of such a case is unscorable, an empty one too, which is how they are found.
    """
    if not is_built_in(graders):
        return {}
    grades = graders.grade([(case, "") for case in cases])
    return {case.id: grade.fault for case, grade in zip(cases, grades, strict=True) if grade.fault}


def describe_ungradable(faults: Mapping[str, str]) -> str:
    """What `ungradable` found, in one sentence."""
    ids = ", ".join(islice(faults, 5)) + (", ..." if len(faults) > 5 else "")
    return f"{len(faults):,} left out of every score ({ids}): {next(iter(faults.values()))}"


def suggest_grader(cases: Sequence[Case]) -> str:
    """The built-in grader that the answers call for. Free text calls for none in particular."""
    answers = [next(iter(accepted_answers(case.answer)), "") for case in cases]
    if all(re.fullmatch(r"\(?[A-Z]\)?", answer) for answer in answers) and (
        all("choices" in case.extra for case in cases) or all(answer.strip("()") <= "J" for answer in answers)
    ):
        return "choice"
    numbers = [bool(re.fullmatch(r"[-−+$€£\d.,/% ]+([eE][+-]?\d+)?", answer)) for answer in answers]
    if all(numbers) and all(map(expected_numbers, answers)):
        return "numeric"
    latex = [bool(re.search(r"\\[a-zA-Z]{2}|\^", answer)) for answer in answers]
    if all(answers) and any(latex) and 2 * sum(map(max, numbers, latex)) > len(answers):
        return "math"
    if all(answers) and any(listed_answers(case.answer) for case in cases):
        return "exact"  # Only a set that is matched word for word lists the spellings that it accepts.
    raise InputError(
        "the frozen set's answers do not show how to grade them; give --grader exact, numeric, math, "
        "choice, judge, regex:PATTERN or module:function"
    )
