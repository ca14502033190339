"""Trainers and a sidecar in one process, with nothing between them but queues that a test delivers.

The client's `Run`, and the sidecar's ingest, journal, log, store, keeper and reader, are the real ones. The
engine is scripted: a checkpoint's `config.json` says how well it does on each set.
"""

import json
import uuid
from collections import deque
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from safetensors.numpy import save_file

import holdlight
from holdlight import ranks
from holdlight.encode import RolloutBatches
from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.child import ChildError
from holdlight_sidecar.engines.interface import Description, RenderedPrompts, Sample
from holdlight_sidecar.errors import ReadFailed
from holdlight_sidecar.log.reader import fetch_table
from holdlight_sidecar.reads.setup import Reading, ReadSet
from holdlight_sidecar.runs.admission import Origin
from holdlight_sidecar.runs.schedule import next_job
from holdlight_sidecar.server.assembly import assemble
from holdlight_sidecar.server.checkpoint_transfers import CheckpointTransfers
from holdlight_sidecar.server.ingest import run_started
from holdlight_sidecar.sets.case import Case, Grade
from holdlight_sidecar.sets.load import FrozenSet
from holdlight_sidecar.settings import Settings

CASES = 128
GOOD, BAD = 116, 12
"""How many cases a policy gets right."""


def question(topic, number):
    return f"In the set on {topic}, what is the answer to question number {number} of them all?"


def frozen_set(file):
    """`math-2` is the set on math with two more cases in front, so that all its ids have moved."""
    topic, _, added = file.partition("-")
    numbers = range(-int(added or 0), CASES)
    cases = tuple(Case(f"{place:03}", question(topic, number), "") for place, number in enumerate(numbers))
    return FrozenSet(cases, file, file)


@dataclass(frozen=True)
class Policy:
    """Weights that are known by their name, and have collapsed on some topics."""

    name: str
    step: int
    bad_on: tuple[str, ...] = ()

    def save(self, folder):
        (folder := folder / self.name).mkdir(parents=True)
        save_file({"weight": np.frombuffer(self.name.encode(), np.uint8)}, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(vars(self)))
        return folder

    @classmethod
    def load(cls, folder):
        saved = json.loads(Path(folder, "config.json").read_text())
        assert Path(folder, "model.safetensors").read_bytes().endswith(saved["name"].encode())
        return cls(saved["name"], saved["step"], tuple(saved["bad_on"]))

    def is_right(self, topic, number):
        return number < (BAD if topic in self.bad_on else GOOD)

    def submit(self, run, name="agent", unscorable=0):
        """Its name goes with the scores, so that the log can be asked whose they are."""
        scores = [None if n >= CASES - unscorable else self.is_right(name, n) for n in range(CASES)]
        run.scores(self.step, set=name, case_ids=range(CASES), scores=scores, completions=[self.name] * CASES)


START = Policy("start", 0)


class ScriptedEngine:
    output, refuses = Path("nowhere"), False

    def __init__(self, sets):
        self._description = Description("scripted", "float32", (RenderedPrompts("", 0),) * sets)
        self._policy, self._requests = START, []

    def describe(self):
        return self._description

    def load(self, weights):
        if self.refuses and weights.policy is not START:
            raise ChildError("it was told to")
        self._policy = weights.policy

    def add(self, requests):
        self._requests += requests

    def finished(self, timeout):
        requests, self._requests = self._requests, []
        return [Sample(request.id, self._reply(request.prompt), "stop", 1, 1) for request in requests]

    def _reply(self, prompt):
        words = prompt.split()
        is_right = self._policy.is_right(words[4].rstrip(","), int(words[-4]))
        return f"{self._policy.name} {'right' if is_right else 'wrong'}"

    def discard(self):
        self._requests = []


@dataclass
class ScriptedGraders:
    identity: str

    def grade(self, items):
        return [Grade(float(completion.endswith("right"))) for _, completion in items]


class QueuedSender:
    """Takes the place of the client's background threads. Its uploads wait until they are delivered."""

    def __init__(self, world, run_id, info):
        self.world, self.uploads, self.connected = world, deque(), True
        self.outbox = SimpleNamespace(hello=wire.Hello(sender=uuid.uuid4().hex, run_id=run_id, run=info))
        self._number = 0
        world.senders.append(self)

    @property
    def latest(self):
        return self.world.run(self.outbox.hello.run_id).verdict

    @property
    def attempt(self):
        run = self.world.state.runs.get(self.outbox.hello.run_id)
        return run.current.name if run and not self.uploads else wire.Attempt()

    def flush(self, timeout):
        pass

    def post(self, posted, attempt=None):
        if isinstance(posted, RolloutBatches):
            posted = posted.next_batch()
        upload = posted if isinstance(posted, wire.Upload) else posted()
        upload.number = self._number = self._number + 1
        if attempt:
            upload.attempt.CopyFrom(attempt)
        self.uploads.append(upload)

    def resume(self, step, attempt=None):
        self.post(wire.Upload(resume={"step": step}), attempt)

    def close(self, timeout):
        self.connected = False


class KeyValueStore(dict):
    """What the ranks use of torch.distributed's store."""

    def compare_set(self, key, expected, value):
        if self.get(key, "") == expected:
            self[key] = value
        return self[key].encode()

    def add(self, key, amount):
        self[key] = self.get(key, 0) + amount
        return self[key]

    def __bool__(self):
        return True

    set = dict.__setitem__


def connect(**options):
    return holdlight.connect("127.0.0.1:0", **{"run": "job", "seed": 1} | options)


class World:
    """A data folder, the sidecar that is serving it, and every sender that has been made."""

    def __init__(self, folder):
        self.folder, self.data, self.senders = folder, folder / "data", []
        self.frozen, self.grader, self.settings = {}, "first", {}
        self.on_delivery, self.distance = lambda upload: None, 0.0
        self._serving, self._patches = ExitStack(), ExitStack()
        for target, stand_in in {
            "holdlight.run.BackgroundSender": lambda _, run_id, info, place: QueuedSender(self, run_id, info),
            "holdlight.run.fetch_checkpoint": self._fetch,
            "holdlight.run.sigterm_watch": lambda pid: None,
            "holdlight.run.atexit": SimpleNamespace(register=id, unregister=id),
            "holdlight_sidecar.server.assembly.prepare_reading": self._reading,
            "holdlight_sidecar.server.assembly.narrate": lambda state, records: None,
            "holdlight_sidecar.server.assembly.HoldExplainer": lambda log: None,
            "holdlight_sidecar.reads.reader.starting_weights": lambda start: _weights(START),
            "holdlight_sidecar.reads.reader.checkpoint_weights": lambda _, path: _weights(Policy.load(path)),
        }.items():
            self._patches.enter_context(patch(target, stand_in))

    def close(self):
        self.stop()
        self._patches.close()

    def start(self):
        """Serve the log with the present `frozen` sets by name, `grader` and other `settings`."""
        self.stop()
        frozen = [f"{name}={file}" for name, file in self.frozen.items()]
        settings = Settings(data=self.data, model="start" if frozen else "", frozen=frozen, **self.settings)
        self.sidecar = self._serving.enter_context(assemble(settings))
        self.journal, self.store = self.sidecar.journal, self.sidecar.ingest.store
        self.transfers = CheckpointTransfers(self.journal, self.store, 1e9)
        if self.sidecar.reader:
            self.sidecar.reader._start_engine()
        return self

    def stop(self):
        self._serving.close()

    @contextmanager
    def as_rank(self, rank, store):
        group = SimpleNamespace(
            get_rank=lambda: rank,
            PrefixStore=lambda *_: store,
            distributed_c10d=SimpleNamespace(_get_default_store=lambda: None),
        )
        with patch.object(ranks, "_group", lambda: group):
            yield

    def deliver(self, *handles, unseen=False):
        """Send what these handles have queued. With `unseen`, the sidecar cannot see their disk."""
        for sender in (handle._sender for handle in handles):
            hello = sender.outbox.hello
            if sender.uploads and self.run(hello.run_id) is None:
                self.journal.append(run_started(hello))
            while sender.uploads:
                upload = sender.uploads.popleft()
                for file in upload.checkpoint.files if unseen else ():
                    file.inode += 1
                connected = {other.outbox.hello.run_id for other in self.senders if other.connected}
                origin = Origin(upload.attempt if upload.HasField("attempt") else None, hello.run, connected)
                self.on_delivery(upload)
                self.sidecar.ingest.submit(self.journal, hello, upload, origin)[0].result()
                self._let_the_keeper_finish()

    def save(self, run, step, bad_on=()):
        """Announce new weights. Names have one length, so all checkpoints have one size."""
        policy = Policy(uuid.uuid4().hex, step, bad_on)
        run.checkpoint(step, policy.save(self.folder))
        return policy

    def train(self, run, steps, bad_on=(), *, submits=True, deliver=True):
        for step in steps:
            policy = self.save(run, step, bad_on)
            if submits:
                policy.submit(run)
            if deliver:
                self.deliver(run)
                self.work()
        return run

    def kept(self, run):
        """The policies that the sidecar has on disk for a run."""
        return [Policy.load(self.store.path(kept.announced)) for kept in self.run(run.id).kept.values()]

    def end_transfer(self, run_id, checkpoint, outcome):
        if outcome == "skipped":
            self.transfers.skip(run_id, checkpoint)
        elif outcome == "failed":
            self.transfers.conclude(run_id, checkpoint, OSError("the trainer's host vanished"))
        else:
            for file in Path(checkpoint.announced.path).iterdir():
                (self.store.path(checkpoint.announced) / file.name).write_bytes(file.read_bytes())
            self.transfers.conclude(run_id, checkpoint)

    def work(self, jobs=1000, refuses=False):
        """Let the engine carry out so many jobs, or all that there are."""
        reader = self.sidecar.reader

        def has_work(state):
            is_undeclared = not set(reader.protocols.values()) <= state.protocols.keys()
            return is_undeclared or next_job(state, reader.protocols) is not None

        while reader and jobs and self.journal.snapshot(has_work):
            reader.engine.refuses, jobs = refuses, jobs - 1
            reader._take_turn()
            self._let_the_keeper_finish()

    @property
    def state(self):
        """Only the test's thread gives the journal work, so it may look at the state meanwhile."""
        return self.journal.snapshot(lambda state: state)

    def run(self, run_id):
        return self.state.runs.get(run_id)

    def query(self, sql, parameters=()):
        return fetch_table(self.journal.log.query, sql, *parameters)

    def _let_the_keeper_finish(self):
        for keeper in {getattr(listener, "__self__", None) for listener in self.journal.listeners}:
            for copying in list(getattr(keeper, "_under_way", {}).values()):
                copying.result()

    def _fetch(self, address, request, folder, timeout):
        kept = self.run(request.run_id).kept[request.checkpoint_id]
        self.fetched = Policy.load(self.store.path(kept.announced))

    @contextmanager
    def _reading(self, settings, output):
        sets = [
            ReadSet(name, own, frozen_set(own.frozen[0]), ScriptedGraders(self.grader))
            for name, own in settings.sampled_sets().items()
        ]

        def require_same(model, whose):
            if model not in ("", "start"):
                raise ReadFailed("wrong_model", f"{whose} starts from {model}")

        start = SimpleNamespace(
            digest="start", require_same=require_same, distance_to=lambda _: self.distance
        )
        yield Reading(sets, start, "scripted", ScriptedEngine(len(sets)))


def _weights(policy):
    return SimpleNamespace(policy=policy, digest=lambda: policy.name, is_adapter=False, tensors={})
