"""The one loop that draws, samples and grades. Reads, `check` and `noise` differ only in their tasks."""

import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from holdlight_sidecar.checkpoints.weights import checkpoint_weights, starting_weights
from holdlight_sidecar.engines.interface import ReadingEngine, Request, Sample
from holdlight_sidecar.reads.setup import HarnessSet, Reading, ReadSet
from holdlight_sidecar.scores.case_scores import CaseScores
from holdlight_sidecar.sets.grading import Grade
from holdlight_sidecar.sets.harness.harnesses import HarnessFailed, HarnessRequest

# Samples are graded and handed on this often, and at once when a task has all that it asked for.
BATCH_SECONDS = 1.0
# The end of a harness is noticed this soon.
HARNESS_POLL_SECONDS = 0.05
_request_ids = count(1 << 32)


class Draw(NamedTuple):
    """One sample to take of one case, which is known by its place in the set."""

    case: int
    sample: int


class Graded(NamedTuple):
    """A draw with what the model said and how that was marked."""

    draw: Draw
    sample: Sample
    grade: Grade


@dataclass(eq=False)
class Task:
    """One set's share of the work on the loaded policy."""

    set: ReadSet
    next_draws: Callable[[], Sequence[Draw]]
    """Is asked whenever the earlier draws are all in. An empty list ends the task."""
    take: Callable[[Sequence[Graded]], object]
    done: Callable[[], object] = lambda: None
    policy_prompt: str = ""
    salt: str = ""
    """Sets this task's seeds apart from those that reads otherwise share."""
    has_enough: Callable[[], bool] = lambda: False
    """Is asked after each batch. True aborts the draws that are still out."""
    adapter: int = 0
    _waiting: int = field(default=0, init=False)
    _arrived: list[tuple[Draw, Sample]] = field(default_factory=list, init=False)


@dataclass(eq=False)
class HarnessTask:
    """One harness's turn on the loaded policy. It makes its own requests, and scores its own episodes."""

    set: HarnessSet
    take: Callable[[CaseScores], object]
    fail: Callable[[HarnessFailed], object]
    policy_prompt: str = ""
    salt: str = ""
    trial_cases: int | None = None


def once(draws: Iterable[Draw]) -> Callable[[], Sequence[Draw]]:
    """The `next_draws` of a task that knows all its draws from the start."""
    rounds = iter([list(draws)])
    return lambda: next(rounds, [])


def sample_and_grade(
    engine: ReadingEngine,
    tasks: Sequence[Task | HarnessTask],
    is_wanted: Callable[[], bool] = lambda: True,
    more: Callable[[], Sequence[Task | HarnessTask]] = tuple,
) -> None:
    """Carry out the tasks together, in one batch of the engine. It gives up once they are not wanted.

    `more` is asked all the while for tasks to join them.
    """
    in_flight: dict[int, tuple[Task, Draw]] = {}
    drawing: list[Task] = []
    running: dict[HarnessTask, Future[CaseScores]] = {}

    def ask(task: Task) -> None:
        draws = task.next_draws()
        requests = [_request(task, draw) for draw in draws]
        in_flight.update((request.id, (task, draw)) for request, draw in zip(requests, draws, strict=True))
        task._waiting = len(draws)
        if draws:
            engine.add(requests)
        else:
            task.done()

    def begin(new: Sequence[Task | HarnessTask]) -> None:
        for task in new:
            if isinstance(task, Task):
                drawing.append(task)
                ask(task)
            else:
                running[task] = stack.enter_context(_running(engine, task))

    with ExitStack() as stack:
        begin(tasks)
        due = time.monotonic() + BATCH_SECONDS
        while in_flight or running:
            begin(more())
            # Noted before the engine is asked, so that episodes which failed with the engine are not taken.
            ended = [each for each, outcome in running.items() if outcome.done()]
            timeout = 0 if ended else HARNESS_POLL_SECONDS if running else max(due - time.monotonic(), 0)
            for sample in engine.finished(timeout):
                task, draw = in_flight.pop(sample.id)
                task._arrived.append((draw, sample))
                task._waiting -= 1
            if is_time := time.monotonic() >= due:
                due = time.monotonic() + BATCH_SECONDS
            for task in drawing:
                if task._arrived and (is_time or not task._waiting):
                    arrived, task._arrived = task._arrived, []
                    task.take(grade(task.set, arrived))
                    if task.has_enough():
                        engine.abort(
                            spare := [each for each, (owner, _) in in_flight.items() if owner is task]
                        )
                        for each_id in spare:
                            del in_flight[each_id]
                        task.done()
                    elif not task._waiting:
                        ask(task)
            for each in ended:
                try:
                    episodes = running.pop(each).result()
                except HarnessFailed as failure:
                    each.fail(failure)
                else:
                    each.take(episodes)
            if is_time and (in_flight or running) and not is_wanted():
                engine.abort(list(in_flight))
                return


@contextmanager
def _running(engine: ReadingEngine, task: HarnessTask) -> Iterator[Future[CaseScores]]:
    """A harness at work on another thread. On exit it is ended, and its key is no longer accepted."""
    sampling = task.set.sampling
    seed = zlib.crc32(f"{sampling.sampling_seed}:{task.salt}".encode())
    with (
        engine.serve(sampling, seed, task.policy_prompt) as served,
        ThreadPoolExecutor(1, "harness") as thread,
    ):
        request = HarnessRequest(served.url, served.key, served.model, task.trial_cases)
        try:
            yield thread.submit(task.set.harness.read, request, task.set.folders)
        finally:
            request.unwanted.set()


def grade(read_set: ReadSet, samples: Sequence[tuple[Draw, Sample]]) -> list[Graded]:
    """A sample with no text, or a mark outside the set's range, is unscorable."""
    said = [
        (read_set.cases[draw.case], _with_reasoning(s)) for draw, s in samples if s.completion is not None
    ]
    marks = iter(read_set.graders.grade(said))
    low, high = read_set.settings.score_low, read_set.settings.score_high
    outside = f"outside the range {low:g} to {high:g}; set --score-low and --score-high"
    graded = []
    for draw, sample in samples:
        mark = Grade(None, sample.fault) if sample.completion is None else next(marks)
        if mark.score is not None and not low <= mark.score <= high:
            mark = Grade(None, f"the grader gave {mark.score:g}, {outside}")
        graded.append(Graded(draw, sample, mark))
    return graded


def _with_reasoning(sample: Sample) -> str:
    """Graders get every family's reasoning in one form, and most of them then leave it out."""
    if sample.reasoning is None:
        return sample.completion or ""
    was_cut_off = sample.finish_reason == "length" and not sample.completion
    return f"<think>{sample.reasoning}{'' if was_cut_off else '</think>'}{sample.completion}"


def _request(task: Task, draw: Draw) -> Request:
    case, sampling = task.set.cases[draw.case], task.set.sampling
    seed = zlib.crc32(f"{sampling.sampling_seed}:{task.salt}:{case.id}:{draw.sample}".encode())
    return Request(
        next(_request_ids), case.prompt, sampling, seed, task.policy_prompt, case.tools, task.adapter
    )


def repeated_scores(
    reading: Reading, checkpoint: Path | None, samples: int, gradings: int, advance: Callable[[int], object]
) -> NDArray[np.float64]:
    """The first set's scores by case, sample and grading. A sample's seed is the same for any checkpoint."""
    start, read_set = reading.start, reading.sets[0]
    assert isinstance(read_set, ReadSet)
    reading.engine.load(checkpoint_weights(start, checkpoint) if checkpoint else starting_weights(start))
    draws = [Draw(case, sample) for case in range(len(read_set.cases)) for sample in range(samples)]
    scores = np.full((len(read_set.cases), samples, gradings), np.nan)

    def take(first: Sequence[Graded]) -> None:
        again = (grade(read_set, [(each.draw, each.sample) for each in first]) for _ in range(gradings - 1))
        for grading, batch in enumerate([first, *again]):
            for draw, _, mark in batch:
                scores[draw.case, draw.sample, grading] = mark.score
        advance(len(first))

    sample_and_grade(reading.engine, [Task(read_set, once(draws), take)])
    return scores
