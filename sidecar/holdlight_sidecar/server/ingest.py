"""Ingest turns what trainers upload into entries for the log."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from holdlight.run import MAX_NAME_CHARACTERS, MAX_SCORES
from holdlight.staging import unstage
from holdlight.sweep import fingerprint
from holdlight.v1 import events_pb2 as events
from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.causes.warnings import MAX_ROWS, count_signs
from holdlight_sidecar.checkpoints.store import CheckpointStore
from holdlight_sidecar.journal import Journal
from holdlight_sidecar.log.schema import ROLLOUT_COLUMNS, Entry
from holdlight_sidecar.runs.admission import Origin
from holdlight_sidecar.runs.state import State
from holdlight_sidecar.runs.track import UNNAMED_SCORES
from holdlight_sidecar.sets.case import Case
from holdlight_sidecar.sets.leaks import LeakIndex
from holdlight_sidecar.sets.load import FrozenSet
from holdlight_sidecar.settings import MAX_SETS, Settings
from holdlight_sidecar.stats import POOLED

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


def history_lost(hello: wire.Hello) -> Entry:
    """Numbered by what the sender was told is durable, so that each loss is stored once."""
    event = events.Event(run_id=hello.run_id, sender=f"lost {hello.sender}", number=hello.acknowledged)
    event.history_lost.SetInParent()
    return Entry(event)


@dataclass(frozen=True)
class Sending:
    """What ingest must know of the run that an upload belongs to."""

    run_id: str
    sweep: str
    scale: wire.Scale | None
    leaked: Mapping[str, frozenset[str]]
    submitted_sets: frozenset[str]
    is_always_read: bool
    """The engine will read its next checkpoint, unless a newer one overtakes it."""

    @classmethod
    def of(cls, state: State, run_id: str, declared: wire.RunInfo | None = None) -> Self:
        """A scale in the stream's `declared` is the one meant, though its resume may not be folded yet."""
        run = state.runs[run_id]
        scaled = declared if declared and declared.HasField("scale") else run.info
        submitted = frozenset(track.name for track in run.tracks.values() if track.submitted)
        sampled = [state.sets[track.name] for track in run.sampled if track.name in state.sets]
        is_read = any(each.every == 1 and each.source != "submitted" for each in sampled)
        return cls(
            run_id,
            run.info.sweep,
            scaled.scale if scaled.HasField("scale") else None,
            dict(run.leaked),
            submitted,
            is_read,
        )


class Ingest:
    """It checks each upload and turns it into entries for the log."""

    def __init__(self, store: CheckpointStore, settings: Settings) -> None:
        self.store, self._settings, self._sets = store, settings, settings.for_sets()
        self._leaks: dict[str, tuple[Sequence[Case], LeakIndex]] = {}

    def look_for_leaks(self, frozen: FrozenSet) -> LeakIndex:
        """From now on, search training prompts for these cases too. Any thread may call it."""
        if frozen.fingerprint not in self._leaks:
            self._leaks = self._leaks | {frozen.fingerprint: (frozen.cases, LeakIndex(frozen.cases))}
        return self._leaks[frozen.fingerprint][1]

    def submit(
        self,
        journal: Journal,
        hello: wire.Hello,
        upload: wire.Upload,
        origin: Origin,
        epoch: int | None = None,
    ) -> tuple[Future[list[events.Record]], int]:
        """Hand an upload to the journal. Returns the future of its records, and their size."""
        run = journal.snapshot(lambda state: Sending.of(state, hello.run_id, hello.run))
        entries = self.entries(run, hello.sender, upload)
        if upload.HasField("scores") or upload.HasField("checkpoint"):
            journal.prepare_evidence(hello.run_id)
        folder = entries[0].event.checkpoint_announced.folder
        stored = journal.submit(entries, epoch, origin)
        if upload.HasField("resume"):
            stored.exception()  # waits, so that the next upload prepares the new attempt's evidence
        elif upload.HasField("checkpoint") and stored.exception() is None:
            if not (stored.result() and entries[0].event.HasField("checkpoint_announced")):
                self.store.remove(folder)
            elif not entries[0].event.checkpoint_announced.awaited:
                unstage(upload.checkpoint.staged_path)
        return stored, sum(entry.size for entry in entries)

    def entries(self, run: Sending, sender: str, upload: wire.Upload) -> list[Entry]:
        """The first entry carries the sender and number. May copy a checkpoint, so it can be slow."""
        event = events.Event(run_id=run.run_id, sender=sender, number=upload.number)
        try:
            event.step = getattr(getattr(upload, upload.WhichOneof("body") or "hello"), "step", 0)
            if min(event.step, upload.attempt.step) < 0:
                raise Rejected("a step cannot be negative")
            if upload.HasField("attempt") and not 0 < len(upload.attempt.id) <= MAX_NAME_CHARACTERS:
                raise Rejected(f"an attempt's id has 1 to {MAX_NAME_CHARACTERS} characters")
            match upload.WhichOneof("body"):
                case "rollouts":
                    # Once: each use of a message's field decodes its text again.
                    texts = upload.rollouts.prompts[:], upload.rollouts.completions[:]
                    entry = _rollouts(event, upload.rollouts, texts, self._settings.rollout_text_share)
                    if run.sweep:
                        logged = event.rollouts_logged
                        logged.sampled, logged.proposed = map(fingerprint, texts)
                    return [entry, *self._leaked(run, event.step, texts[0])]
                case "round":
                    event.round_logged.CopyFrom(upload.round)
                case "scores":
                    return [
                        _scores(event, upload.scores, self._scale(run, upload.scores.set or UNNAMED_SCORES))
                    ]
                case "checkpoint":
                    if len(upload.checkpoint.ticket) > MAX_NAME_CHARACTERS:
                        raise Rejected(f"a ticket has at most {MAX_NAME_CHARACTERS} characters")
                    announced = self.store.take(upload.checkpoint, will_be_read=run.is_always_read)
                    event.checkpoint_announced.CopyFrom(announced)
                    event.checkpoint_announced.winner = upload.checkpoint.winner
                case "resume":
                    event.attempt_started.SetInParent()
                case "end":
                    event.run_ended.failure = upload.end.failure[:MAX_NAME_CHARACTERS]
                case "dropped":
                    event.rollouts_dropped.CopyFrom(upload.dropped)
                case _:
                    raise Rejected(
                        "it is empty, a second hello, or of a kind that this sidecar does not know"
                    )
        except Rejected as error:
            event.upload_rejected.reason = str(error)
        return [Entry(event)]

    def _scale(self, run: Sending, name: str) -> wire.Scale:
        """The scale of a submitted set: its table's, else the run's, else the sidecar's."""
        own = self._sets.get(name)
        if own and (own.frozen or name in self._settings.harnesses):
            raise Rejected(f"the sidecar samples the set {name} itself; submit these under another name")
        if name == POOLED or len(name) > MAX_NAME_CHARACTERS or not name.isprintable():
            raise Rejected(
                f"a set's name is up to {MAX_NAME_CHARACTERS} printable characters, other than {POOLED}"
            )
        if len(run.submitted_sets | {name}) > MAX_SETS:
            raise Rejected(
                f"a run has at most {MAX_SETS} submitted sets; give a set the same name at every step"
            )
        if own and self._settings.sets[name].model_fields_set & {
            "score_low",
            "score_high",
            "lower_is_better",
        }:
            return own.scale
        return run.scale or self._settings.scale

    def _leaked(self, run: Sending, step: int, prompts: Sequence[str]) -> Iterator[Entry]:
        for frozen_set, (cases, index) in self._leaks.items():
            seen = {cases[place].id for place in index.find(prompts)}
            if fresh := sorted(seen.difference(run.leaked.get(frozen_set, ()))):
                leak = events.LeakFound(frozen_set=frozen_set, case_ids=fresh)
                yield Entry(events.Event(run_id=run.run_id, step=step, leak_found=leak))


def _numbers(values: Sequence[float] | np.ndarray) -> pa.Array:
    """NaN is "none"."""
    return pa.array(np.asarray(values, np.float64), from_pandas=True)


def _rollouts(
    event: events.Event, batch: wire.Rollouts, texts: tuple[list[str], list[str]], text_share: float
) -> Entry:
    # A trainer that must drop its text still sends the rewards.
    count = (
        len(batch.prompts) or len(batch.rewards) or max((len(part.values) for part in batch.parts), default=0)
    )
    lengths = {
        len(batch.completions) if batch.prompts or batch.completions else count,
        len(batch.rewards) or count,
        *(len(part.values) for part in batch.parts),
    }
    if lengths != {count} or len(batch.completions) != len(batch.prompts):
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
    part_values = [part.values[:] for part in batch.parts]
    signs = count_signs(*texts, rewards[:MAX_ROWS].tolist(), dict(zip(names, part_values, strict=True)))
    signs.lowest_reward = usable.min() if len(usable) else 0
    event.rollouts_logged.signs.CopyFrom(signs)
    parts = pa.MapArray.from_arrays(
        pa.array(np.arange(count + 1, dtype=np.int32) * len(names)),
        pa.array(names * count, pa.string()),
        _numbers(np.array(part_values).T.ravel()),
    )
    unkept = None
    if text_share < 1 and batch.prompts:
        # By prompt and step, so that a group is kept whole.
        keys = (f"{batch.step} {prompt}".encode() for prompt in texts[0])
        unkept = (
            np.array([hashlib.sha1(key).digest()[:4] for key in keys], "S4").view(">u4") >= text_share * 2**32
        )
    kept = [
        pa.array(column, pa.string(), mask=unkept) if column else pa.nulls(count, pa.string())
        for column in texts
    ]
    return Entry(event, pa.table([*kept, _numbers(rewards), parts], schema=ROLLOUT_COLUMNS))


def _scores(event: events.Event, scores: wire.Scores, scale: wire.Scale) -> Entry:
    count = len(scores.scores)
    optional = {
        "slice": scores.slices,
        "cluster": scores.clusters,
        "prompt": scores.prompts,
        "completion": scores.completions,
    }
    if {len(scores.case_ids), *(len(column) or count for column in optional.values())} != {count}:
        raise Rejected("case_ids, scores, slices, clusters, prompts and completions must be of equal length")
    if not 0 < count <= MAX_SCORES:
        raise Rejected(f"a read has 1 to {MAX_SCORES:,} scores")
    submitted = events.ScoresSubmitted(count=count, scale=scale, set=scores.set, attempt=scores.attempt)
    event.scores_submitted.CopyFrom(submitted)
    # A table that has been through floats spells the id 1 as 1.0.
    case_ids = pc.replace_substring_regex(pa.array(scores.case_ids[:], pa.string()), r"^(-?\d+)\.0$", r"\1")
    content = hashlib.blake2b("\0".join(case_ids.to_pylist()).encode(), digest_size=8)
    content.update(np.asarray(scores.scores[:]).tobytes())
    event.scores_submitted.digest = int.from_bytes(content.digest())
    rows = {
        "case_id": case_ids,
        "sample": _occurrences(pc.index_in(case_ids, case_ids).to_numpy()),
        "score": _numbers(scores.scores[:]),
    }
    for name, column in optional.items():
        if column:
            rows[name] = pa.array(
                column[:] if name == "completion" else [text or None for text in column], pa.string()
            )
    return Entry(event, pa.table(rows))


def _occurrences(keys: np.ndarray) -> np.ndarray:
    """For each row, how many earlier rows have its key."""
    order = np.argsort(keys, kind="stable")
    counted = np.empty(len(keys), np.int32)
    counted[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return counted
