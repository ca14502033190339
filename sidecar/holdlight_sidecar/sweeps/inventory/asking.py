"""Having an engine break prompts into rules."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from holdlight_sidecar.checkpoints.weights import starting_weights
from holdlight_sidecar.child import ChildError
from holdlight_sidecar.engines.interface import Request, Workload, sample_all
from holdlight_sidecar.engines.opening import open_engine
from holdlight_sidecar.engines.settings import EngineSettings, SamplingSettings
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.sweeps.inventory.breakdown import (
    Answer,
    breakdown,
    incapable,
    passages,
    read_answer,
    remembered,
)
from holdlight_sidecar.sweeps.inventory.meaning import Progress
from holdlight_sidecar.sweeps.inventory.model import Breakdown

TRIAL_PASSAGES = 4


class Incapable(Exception):
    """Says what the model returned."""

    def __init__(self, reason: str, dropped: int) -> None:
        super().__init__(reason)
        self.dropped = dropped


def break_down(
    prompts: Sequence[str], settings: EngineSettings, sampling: SamplingSettings, progress: Progress
) -> dict[str, Breakdown]:
    """By prompt. A model that fails on the first few passages is asked no more."""
    model = settings.model or ""
    done = {prompt: made for prompt, made in remembered(prompts).items() if made.model == model}
    wanted = [prompt for prompt in dict.fromkeys(prompts) if prompt not in done]
    work = [passage for prompt in wanted for passage in passages(prompt)]
    answers: dict[int, Answer] = {}
    if work:
        requests = [
            Request(index, passage.messages(), sampling, seed=0) for index, passage in enumerate(work)
        ]
        step = -(-len(requests) // TRIAL_PASSAGES)
        stages = requests[::step], [each for each in requests if each.id % step]
        with (
            tempfile.NamedTemporaryFile(prefix="holdlight-engine-") as output,
            open_engine(
                settings, [Workload([each.prompt for each in requests], sampling)], Path(output.name)
            ) as opened,
        ):
            try:
                opened.engine.describe()
                opened.engine.load(starting_weights(opened.start))
                for stage in filter(None, stages):
                    for batch in sample_all(opened.engine, stage):
                        for each in batch:
                            answers[each.id] = read_answer(work[each.id], each.completion or "")
                        progress(len(answers), len(work))
                    if reason := incapable(list(answers.values())):
                        raise Incapable(reason, sum(each.dropped for each in answers.values()))
            except ChildError as error:
                raise InputError(f"{model} failed: {error}; try again, or pass --sentences") from None
    for prompt in wanted:
        done[prompt] = breakdown(
            model, [answers[at] for at, each in enumerate(work) if each.prompt == prompt]
        )
    return done
