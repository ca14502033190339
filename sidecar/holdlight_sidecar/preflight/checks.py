"""All the checks, the quick ones first."""

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from holdlight_sidecar.checkpoints.weights import starting_weights
from holdlight_sidecar.child import ChildError
from holdlight_sidecar.errors import InputError, ReadFailed
from holdlight_sidecar.preflight import machine, read_checks
from holdlight_sidecar.preflight.finding import Finding
from holdlight_sidecar.preflight.grader import check_grader
from holdlight_sidecar.preflight.read_checks import Trial, check_harness, try_set
from holdlight_sidecar.preflight.training_data import (
    TrainerFormat,
    TrainingData,
    check_overlap,
    check_template,
)
from holdlight_sidecar.process import last_lines
from holdlight_sidecar.reads.setup import HarnessSet, Reading, ReadSet, prepare_reading
from holdlight_sidecar.settings import Settings

_NO_ANSWER = "The model did not answer."

Doing = Callable[[str, str], object]
"""Is told the stage, and how far it has got."""


@dataclass(frozen=True)
class Preflight:
    """What `holdlight check` was asked to try."""

    settings: Settings
    sample: int
    answer_format: str
    training: Sequence[TrainingData]
    trainer: TrainerFormat
    trainer_gpus: str | None

    def findings(self, doing: Doing) -> Iterator[Finding]:
        settings = self.settings
        with (
            tempfile.TemporaryDirectory(prefix="holdlight-check-") as folder,
            prepare_reading(settings, Path(folder, "engine.log")) as reading,
        ):
            for each in reading.sets:
                yield from _of_set(each, reading, self._before_the_model(each, reading, doing))
            yield machine.check_gpus(settings, self.trainer_gpus)
            doing("loading the model", "")
            trials: dict[str, Trial] = {}
            episodes: dict[str, Finding] = {}
            try:
                loaded = self._load(reading)
                # One set after another, so that each has its own time.
                for each, prompts in zip(reading.sets, reading.engine.describe().workloads, strict=True):
                    doing(stage := f"sampling {each.name}", "")
                    if isinstance(each, HarnessSet):
                        episodes[each.name] = check_harness(reading.engine, each, self.sample)
                    else:
                        progress = partial(doing, stage)
                        trials[each.name] = try_set(
                            reading.engine, each, prompts.too_long, self.sample, progress
                        )
            except (ChildError, InputError, ReadFailed) as error:
                loaded = self._no_answer(reading, error)
            yield loaded
        for each in reading.sets:
            if isinstance(each, HarnessSet):
                yield from _of_set(each, reading, _from_the_episodes(each, episodes.get(each.name)))
            else:
                yield from _of_set(each, reading, _from_the_trial(each, trials.get(each.name)))
        answered = loaded.status == "ok"
        yield machine.check_memory(settings) if answered else Finding("memory", "skipped", _NO_ANSWER)
        yield machine.check_disk(reading.start, list(trials.values()), settings)

    def _before_the_model(
        self, read_set: ReadSet | HarnessSet, reading: Reading, doing: Doing
    ) -> Iterator[Finding]:
        def searched(rows: int) -> None:
            doing("searching the training data", f"{rows:,} rows")

        if isinstance(read_set, HarnessSet):
            if cases := read_set.harness.cases:
                yield check_overlap(cases, self.training, searched)
            else:
                yield Finding("overlap", "skipped", "A command shows its prompts only in a read.")
            return
        doing("trying the grader", read_set.name)
        yield check_grader(read_set, self.sample, self.answer_format)
        yield check_overlap(read_set.cases, self.training, searched)
        doing("rendering a prompt", read_set.name)
        yield check_template(read_set, reading.start, self.trainer)

    def _load(self, reading: Reading) -> Finding:
        began = time.monotonic()
        description = reading.engine.describe()
        reading.engine.load(starting_weights(reading.start))
        engine, dtype, seconds = description.engine, description.dtype, time.monotonic() - began
        on = ", ".join(filter(None, [engine, dtype]))
        figures = {"engine": engine, "dtype": dtype, "start_seconds": seconds}
        return Finding(
            "model", "ok", f"{self.settings.model} is ready in {seconds:.0f} s ({on}).", figures=figures
        )

    def _no_answer(self, reading: Reading, error: Exception) -> Finding:
        output = reading.engine.output
        said = last_lines(output) if output.exists() else ""
        cure = (
            "Check --endpoint, its key, and the name that it knows the model by."
            if self.settings.endpoint
            else "Check --model and the memory that it needs, or try --engine transformers."
        )
        shown = {"the engine's output ends": said} if said else {}
        return Finding(
            "model", "failed", f"{self.settings.model} does not answer: {error}", cure, shown=shown
        )


def _from_the_episodes(read_set: HarnessSet, tried: Finding | None) -> Iterator[Finding]:
    yield tried or Finding("harness", "skipped", _NO_ANSWER)
    if cases := read_set.harness.cases:
        yield read_checks.check_resolution(cases, None, read_set.settings)


def _from_the_trial(read_set: ReadSet, trial: Trial | None) -> Iterator[Finding]:
    settings = read_set.settings
    if trial:
        yield read_checks.check_score(trial, settings)
        yield read_checks.check_truncation(trial, settings)
        yield read_checks.check_decoding(trial, settings)
        yield read_checks.check_time(trial, settings)
    else:
        yield from (
            Finding(check, "skipped", _NO_ANSWER) for check in ("score", "truncation", "decoding", "time")
        )
    yield read_checks.check_resolution(read_set.cases, trial, settings)


def _of_set(
    read_set: ReadSet | HarnessSet, reading: Reading, findings: Iterator[Finding]
) -> Iterator[Finding]:
    """Each finding names its set, and its summary does too where there are several."""
    prefix = f"{read_set.name}: " if len(reading.sets) > 1 else ""
    return (replace(each, set=read_set.name, summary=prefix + each.summary) for each in findings)
