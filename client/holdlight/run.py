"""The trainer's handle. A caller's own mistake raises at the call; nothing about the sidecar does."""

import atexit
import os
import threading
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from holdlight import columns
from holdlight.channel import split_address
from holdlight.encode import encodable, rollout_uploads
from holdlight.fetch import FetchError, fetch_checkpoint
from holdlight.ranks import Ranks, group_is_yet_to_form
from holdlight.sender import BackgroundSender, new_outbox
from holdlight.staging import secure
from holdlight.sweep import fingerprint, place_in_sweep, sidecar_address
from holdlight.v1 import trainer_pb2 as wire
from holdlight.v1.sweeps_pb2 import Round
from holdlight.verdict import Verdict

MAX_NAME_CHARACTERS = 200
MAX_SCORES = 500_000


def connect(
    address: str | None = None,
    *,
    run: str,
    seed: int | None = None,
    sweep: str | None = None,
    model: str | os.PathLike[str] | None = None,
    prompt: str | None = None,
    score_range: tuple[float, float] | None = None,
    lower_is_better: bool = False,
    resume: str | None = None,
    resume_step: int | None = None,
) -> "Run":
    """Start a run, or resume the one whose `id` is `resume`. Returns at once, sidecar or no sidecar."""
    address = sidecar_address(address)
    split_address(address)
    if not 0 < len(run) <= MAX_NAME_CHARACTERS:
        raise ValueError(f"run must be a name of 1 to {MAX_NAME_CHARACTERS} characters")
    if (resume is None) != (resume_step is None):
        raise ValueError("to resume, give both resume (the run's id) and resume_step (the step restored)")
    seed, sweep = place_in_sweep(seed, sweep)
    info = wire.RunInfo(name=run, seed=seed, sweep=sweep, prompt=prompt)
    if model is not None:
        info.model = model_name(model)
    if score_range or lower_is_better:
        low, high = score_range or (0.0, 1.0)
        if not 0 < high - low < float("inf"):
            raise ValueError(f"score_range must be (low, high), finite and rising, not {score_range}")
        info.scale.CopyFrom(wire.Scale(low=low, high=high, lower_is_better=lower_is_better))
    step = None if resume_step is None else columns.whole_step(resume_step)
    return Run(address, resume or uuid.uuid4().hex, info.SerializeToString(), resume_step=step)


def model_name(model: str | os.PathLike[str]) -> str:
    """A folder is made absolute, since the sidecar has another working folder."""
    return os.path.abspath(model) if os.path.isdir(model) else os.fspath(model)


class Run:
    """Safe to share between threads, to inherit across a fork and to pickle into a worker."""

    def __init__(
        self, address: str, run_id: str, info: bytes, owner: bool = True, resume_step: int | None = None
    ) -> None:
        self._address, self._proposed_id, self._resume_step = address, run_id, resume_step
        self._info = wire.RunInfo.FromString(info)
        self._owner = owner
        self._pid = os.getpid()
        self._closed = False
        self._announced = False
        self._joining = threading.Lock()
        self._joined: tuple[Ranks, BackgroundSender] | None = None
        # Ranks can agree on an id only once their process group exists, which it will by the first call.
        if not group_is_yet_to_form():
            self._join()
        atexit.register(self.close)

    @property
    def id(self) -> str:
        """Save it with the trainer's state, to resume the run."""
        return self._courier.outbox.hello.run_id

    def rollouts(
        self,
        step: int,
        *,
        prompts: Any,
        completions: Any,
        rewards: Any = None,
        parts: Mapping[str, Any] | None = None,
    ) -> None:
        """Record a step's samples: one prompt, completion, reward and value of each part per row."""
        prompts = columns.copy_texts("prompts", prompts)
        completions = columns.copy_texts("completions", completions)
        parts = {str(name): columns.copy_numbers(name, part) for name, part in (parts or {}).items()}
        given = {"prompts": prompts, "completions": completions}
        if rewards is not None:
            given["rewards"] = rewards = columns.copy_numbers("rewards", rewards)
        columns.require_equal_lengths(given | {f"part {name!r}": part for name, part in parts.items()})
        uploads = rollout_uploads(columns.whole_step(step), prompts, completions, rewards or (), parts)
        self._post(uploads, len(prompts))

    def checkpoint(
        self, step: int, source: Any = None, *, prompt: str | None = None, winner: bool = False
    ) -> None:
        """Announce a saved folder or its URL, a live model (saved during the call) or a prompt, on rank 0.

        `winner` nominates it as the run's entry in its sweep, in place of the last checkpoint.
        """
        step = columns.whole_step(step)
        if (source is None) == (prompt is None):
            raise ValueError("give either a checkpoint (a folder or a model) or prompt=")
        self._announced = True
        if not self._ranks.leads:
            return
        if prompt is None:
            checkpoint = secure(step, source)
        else:
            checkpoint = wire.Checkpoint(step=step, prompt=encodable(prompt))
        checkpoint.winner = winner
        self._post([wire.Upload(checkpoint=checkpoint)])

    def round(self, step: int, *, sampled: Any = (), proposed: Any = (), cost: float = 0.0) -> None:
        """Fingerprint the cases that a round of a search sampled and the texts it proposed. Calls add up."""
        if not 0 <= cost < float("inf"):
            raise ValueError(f"cost must be a finite number from 0 up, not {cost}")
        searched = Round(
            step=columns.whole_step(step),
            sampled=fingerprint(columns.copy_labels("sampled", sampled)),
            proposed=fingerprint(columns.copy_labels("proposed", proposed)),
            cost=cost,
        )
        self._post([wire.Upload(round=searched)])

    def scores(
        self, step: int, *, case_ids: Any, scores: Any, slices: Any = None, clusters: Any = None
    ) -> None:
        """Submit one whole read that was evaluated elsewhere. None is unscorable, not zero."""
        labelled = {"case_ids": case_ids, "slices": slices, "clusters": clusters}
        given: dict[str, Any] = {
            name: list(map(encodable, columns.copy_labels(name, column)))
            for name, column in labelled.items()
            if column is not None or name == "case_ids"
        }
        given["scores"] = columns.copy_numbers("scores", scores)
        columns.require_equal_lengths(given)
        if not 0 < len(given["scores"]) <= MAX_SCORES:
            raise ValueError(f"a read has 1 to {MAX_SCORES:,} scores, not {len(given['scores']):,}")
        self._announced = True
        self._post([wire.Upload(scores=wire.Scores(step=columns.whole_step(step), **given))])

    @property
    def verdict(self) -> Verdict:
        verdict = self._courier.verdict
        out_of_touch = self._forked or (self._courier.connection.down and not self._closed)
        return verdict.gone_stale() if out_of_touch else verdict

    def should_stop(self) -> bool:
        """True on a hold. Ranks that each call it once a step all get True at the same step."""
        hold = self._courier.verdict.hold
        return hold if self._forked else self._ranks.should_stop(hold)

    def wait(self, step: int, timeout: float | None = 600) -> Verdict | None:
        """Block for the verdict on `step` or a later one. None if it has not come in time."""

        def answered() -> bool:
            sent = self._courier.latest
            return sent is not None and sent.step >= step and not (sent.starting_model and self._announced)

        if not (self._forked or self._closed):
            self._courier.wait_for(answered, timeout)
        return self._courier.verdict if answered() else None

    def flush(self, timeout: float | None = 30) -> bool:
        """Block until the sidecar has everything so far on its disk. Returns whether it has."""
        return not self._forked and self._courier.flush(timeout) and not self._courier.outbox.dropped

    def rollback(self, folder: str | os.PathLike[str], timeout: float = 3600) -> int:
        """Fetch the last good checkpoint into `folder`, open a new attempt from its step, return that.

        Nothing is fetched where the last good policy is the starting model, at step 0.
        """
        sent = None if self._forked else self._courier.latest
        if sent is None or not (sent.last_good.checkpoint_id or sent.last_good.starting_model):
            raise FetchError("the sidecar has no good checkpoint of this run")
        if not sent.last_good.starting_model:
            request = wire.FetchRequest(run_id=self.id, checkpoint_id=sent.last_good.checkpoint_id)
            fetch_checkpoint(self._address, request, Path(folder), timeout)
        self._courier.resume(sent.last_good.step)
        self._ranks.publish(hold=False)
        return sent.last_good.step

    def close(self, timeout: float | None = None) -> None:
        """End the run. What the sidecar has not taken by `timeout` stays in the spool. Also runs at exit.

        Without one it waits five seconds, and then for as long as a checkpoint is on its way.
        """
        if self._closed or self._forked or self._joined is None:
            return
        if self._owner and self._ranks.leads:
            self._post([wire.Upload(end=wire.End())])
        self._closed = True
        atexit.unregister(self.close)
        self._courier.close(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Run, (self._address, self.id, self._info.SerializeToString(), False)

    def _join(self) -> tuple[Ranks, BackgroundSender]:
        if self._joined is None:
            with self._joining:
                if self._joined is None:
                    ranks = Ranks(self._info.name if self._owner and not self._forked else None)
                    courier = BackgroundSender(
                        self._address, ranks.agree("id", self._proposed_id), self._info
                    )
                    if self._resume_step is not None and ranks.leads:
                        courier.resume(self._resume_step)
                    self._joined = ranks, courier
        return self._joined

    @property
    def _ranks(self) -> Ranks:
        return self._join()[0]

    @property
    def _courier(self) -> BackgroundSender:
        return self._join()[1]

    @property
    def _forked(self) -> bool:
        return os.getpid() != self._pid

    def _post(self, uploads: Iterable[wire.Upload], rollouts: int = 0) -> None:
        if self._closed:
            raise ValueError("this run is closed")
        if not self._forked:
            self._courier.post(uploads, rollouts)
            return
        # gRPC does not survive a fork, so the child leaves a spool for its parent to deliver.
        outbox = new_outbox(self._address, self.id, self._info)
        for upload in uploads:
            outbox.add(upload)
        outbox.close()
