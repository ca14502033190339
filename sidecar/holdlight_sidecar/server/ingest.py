"""Uploads as log entries."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from holdlight.run import MAX_NAME_CHARACTERS, MAX_SCORES
from holdlight.sweep import fingerprint
from holdlight.v1 import events_pb2 as events
from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.checkpoints.store import CheckpointStore
from holdlight_sidecar.log.schema import ROLLOUT_COLUMNS, SAMPLE_COLUMNS, Entry
from holdlight_sidecar.runs.state import RunState
from holdlight_sidecar.sets.leaks import LeakIndex
from holdlight_sidecar.sets.load import FrozenSet

MAX_BATCH_ROLLOUTS = 1_000_000
MAX_REWARD_PARTS = 1_000


class Rejected(ValueError):
    """An upload that makes no sense. It is logged as such, so that it cannot block those behind it."""


def check_hello(hello: wire.Hello) -> None:
    for field, text in {"sender": hello.sender, "run_id": hello.run_id, "run.name": hello.run.name}.items():
        if not 0 < len(text) <= MAX_NAME_CHARACTERS:
            raise Rejected(
                f"a stream opens with a hello whose {field} has 1 to {MAX_NAME_CHARACTERS} characters"
            )
    if hello.run.HasField("scale") and not 0 < hello.run.scale.high - hello.run.scale.low < np.inf:
        raise Rejected("the scale's low must be below its high, and both finite")


def run_started(hello: wire.Hello) -> Entry:
    """Numbered under the run's own id, so that only the first hello of a run stores it."""
    return Entry(
        events.Event(run_id=hello.run_id, sender=f"run {hello.run_id}", number=1, run_started=hello.run)
    )


@dataclass
class Ingest:
    store: CheckpointStore
    scale: wire.Scale
    frozen: FrozenSet | None
    text_share: float

    def __post_init__(self) -> None:
        self._leaks = LeakIndex(self.frozen.cases) if self.frozen else None

    def entries(self, run: RunState, sender: str, upload: wire.Upload) -> list[Entry]:
        """The first entry carries the sender and number. May copy a checkpoint, so it can be slow."""
        event = events.Event(run_id=run.id, sender=sender, number=upload.number)
        kind = upload.WhichOneof("body")
        try:
            event.step = getattr(getattr(upload, kind or "hello"), "step", 0)
            if event.step < 0:
                raise Rejected("a step cannot be negative")
            match kind:
                case "rollouts":
                    # Once: each use of a message's field decodes its text again.
                    texts = upload.rollouts.prompts[:], upload.rollouts.completions[:]
                    entry = _rollouts(event, upload.rollouts, texts, self.text_share)
                    if run.info.sweep:
                        logged = event.rollouts_logged
                        logged.sampled, logged.proposed = map(fingerprint, texts)
                    return [entry, *self._leaked(run, event.step, texts[0])]
                case "round":
                    event.round_logged.CopyFrom(upload.round)
                case "scores":
                    return [
                        _scores(
                            event, upload.scores, run.info.scale if run.info.HasField("scale") else self.scale
                        )
                    ]
                case "checkpoint":
                    if len(upload.checkpoint.ticket) > MAX_NAME_CHARACTERS:
                        raise Rejected(f"a ticket has at most {MAX_NAME_CHARACTERS} characters")
                    # Only a read makes links into copies, and no engine will read these.
                    copy = self.frozen is None or run.submits_scores
                    event.checkpoint_announced.CopyFrom(self.store.secure(upload.checkpoint, copy=copy))
                    event.checkpoint_announced.winner = upload.checkpoint.winner
                case "resume":
                    event.attempt_started.SetInParent()
                case "end":
                    event.run_ended.SetInParent()
                case "dropped":
                    event.rollouts_dropped.CopyFrom(upload.dropped)
                case _:
                    raise Rejected(
                        "it is empty, a second hello, or of a kind that this sidecar does not know"
                    )
        except Rejected as error:
            event.upload_rejected.reason = str(error)
        return [Entry(event)]

    def _leaked(self, run: RunState, step: int, prompts: Sequence[str]) -> list[Entry]:
        if not (self.frozen and self._leaks):
            return []
        known = run.leaked.get(self.frozen.fingerprint, set())
        seen = (self.frozen.cases[index].id for index in self._leaks.find(prompts))
        if not (fresh := sorted(case_id for case_id in seen if case_id not in known)):
            return []
        leak = events.LeakFound(frozen_set=self.frozen.fingerprint, case_ids=fresh)
        return [Entry(events.Event(run_id=run.id, step=step, leak_found=leak))]


def _numbers(values: Sequence[float] | np.ndarray) -> pa.Array:
    """NaN is "none"."""
    return pa.array(np.asarray(values, np.float64), from_pandas=True)


def _rollouts(
    event: events.Event, batch: wire.Rollouts, texts: tuple[list[str], list[str]], text_share: float
) -> Entry:
    count = len(batch.prompts)
    lengths = {
        len(batch.completions),
        len(batch.rewards) or count,
        *(len(part.values) for part in batch.parts),
    }
    if lengths != {count}:
        raise Rejected("prompts, completions, rewards and each part must be of equal length")
    if count > MAX_BATCH_ROLLOUTS:
        raise Rejected(f"a batch has at most {MAX_BATCH_ROLLOUTS:,} rollouts")
    names = [part.name for part in batch.parts]
    if len(set(names)) != len(names) or len(names) > MAX_REWARD_PARTS:
        raise Rejected(f"a batch has at most {MAX_REWARD_PARTS:,} reward parts, each with a name of its own")

    rewards = np.array(batch.rewards[:]) if batch.rewards else np.full(count, np.nan)
    # Past this size a square would overflow.
    usable = rewards[np.abs(rewards) < 1e100]
    event.rollouts_logged.CopyFrom(
        events.RolloutsLogged(
            count=count, rewarded=len(usable), reward_sum=usable.sum(), reward_square_sum=(usable**2).sum()
        )
    )
    parts = pa.MapArray.from_arrays(
        pa.array(np.arange(count + 1, dtype=np.int32) * len(names)),
        pa.array(names * count, pa.string()),
        _numbers(np.array([part.values[:] for part in batch.parts]).T.ravel()),
    )
    unkept = None
    if text_share < 1:
        # By prompt and step, so that a group is kept whole.
        keys = (f"{batch.step} {prompt}".encode() for prompt in texts[0])
        unkept = (
            np.array([hashlib.sha1(key).digest()[:4] for key in keys], "S4").view(">u4") >= text_share * 2**32
        )
    kept = [pa.array(column, pa.string(), mask=unkept) for column in texts]
    return Entry(event, pa.table([*kept, _numbers(rewards), parts], schema=ROLLOUT_COLUMNS))


def _scores(event: events.Event, scores: wire.Scores, scale: wire.Scale) -> Entry:
    count = len(scores.scores)
    if {len(scores.case_ids), len(scores.slices) or count, len(scores.clusters) or count} != {count}:
        raise Rejected("case_ids, scores, slices and clusters must be of equal length")
    if not 0 < count <= MAX_SCORES:
        raise Rejected(f"a read has 1 to {MAX_SCORES:,} scores")
    event.scores_submitted.CopyFrom(events.ScoresSubmitted(count=count, scale=scale))
    case_ids = pa.array(scores.case_ids[:], pa.string())
    given = {
        "case_id": case_ids,
        "sample": _occurrences(pc.index_in(case_ids, case_ids).to_numpy()),
        "score": _numbers(scores.scores[:]),
        "slice": [label or None for label in scores.slices],
        "cluster": [label or None for label in scores.clusters],
    }
    columns = [
        given[field.name] if len(given.get(field.name, ())) else pa.nulls(count, field.type)
        for field in SAMPLE_COLUMNS
    ]
    return Entry(event, pa.table(columns, schema=SAMPLE_COLUMNS))


def _occurrences(keys: np.ndarray) -> np.ndarray:
    """For each row, how many earlier rows have its key."""
    order = np.argsort(keys, kind="stable")
    counted = np.empty(len(keys), np.int32)
    counted[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return counted
