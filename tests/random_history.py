"""Random histories of a run, in a real log with the real judge."""

import random

import numpy as np
import pyarrow as pa

from holdlight.v1 import events_pb2 as events
from holdlight_sidecar.journal import Journal
from holdlight_sidecar.log.schema import Entry
from holdlight_sidecar.log.writer import LogWriter
from holdlight_sidecar.runs.status import status

CASES = 120
IDS = [str(number) for number in range(CASES)]
SCALE = {"high": 1}


class History:
    """One run with a sampled set and two submitted ones, to which anything may happen at any step."""

    def __init__(self, path, seed, observers=()):
        self.run_id, self.observers = "r", observers
        self.path, self.random, self.numbers = path, random.Random(seed), np.random.default_rng(seed)
        self.difficulty = self.numbers.random(CASES)
        self.step, self.level, self.journal = 0, 0.6, None
        self.restart()
        declared = {
            "name": "math",
            "role": "guard",
            "every": 1,
            "tolerance": 0.05,
            "budget": 1,
            "source": "frozen",
        }
        self.log(sidecar_started={"engine": "vllm", "sets": [declared]}, run_id="")
        self.log({"case_id": IDS}, frozen_set_stored={"fingerprint": "f", "cases": CASES}, run_id="")
        self.log(protocol_declared={"id": "p", "frozen_set": "f", "scale": SCALE}, run_id="")
        self.log(run_started={"name": "run"})
        self.read(0)

    def restart(self):
        self.close()
        self.writer = LogWriter(self.path)
        self.journal = Journal(self.writer, "kept", 1e9, self.observers)

    def close(self):
        if self.journal:
            self.journal.close()
            self.writer.__exit__()

    def log(self, rows=None, run_id=None, step=None, **kind):
        run_id = self.run_id if run_id is None else run_id
        event = events.Event(run_id=run_id, step=self.step if step is None else step, **kind)
        return self.journal.append(Entry(event, rows and pa.table(rows)))[0].seq

    def scores(self, cases=CASES):
        right = self.difficulty + self.numbers.normal(0, 0.05, CASES) < self.level
        return {"case_id": IDS[:cases], "score": right[:cases].astype(float)}

    def read(self, checkpoint):
        ids = {"protocol": "p", "checkpoint_id": checkpoint, "set": "math"}
        read = self.log(read_started=ids)
        self.log(self.scores(), samples_graded={"read_id": read, "count": CASES})
        self.log(read_finished={"read_id": read, **ids})

    def submit(self, name, step):
        rows = self.scores(min(80 + 4 * step, CASES))
        self.log(rows, step=step, scores_submitted={"scale": SCALE, "set": name})

    def advance(self):
        chance, verdict = self.random.random(), self.status().runs[-1].verdict
        if chance < 0.15:
            self.log(leak_found={"frozen_set": "f", "case_ids": self.random.sample(IDS, 15)})
        elif chance < 0.3:
            self.submit("agent", self.random.randint(0, self.step))
        elif chance < 0.5 and verdict.HasField("since_step"):
            self.log(hold_acknowledged={})
        elif chance < 0.7 and verdict.HasField("since_step"):
            self.step, self.level = verdict.last_good.step, 0.7
            self.log(attempt_started={})
        else:
            self.step += 1
            self.level = min(max(self.level + self.random.choice([0.1, 0, 0, -0.05, -0.25]), 0.2), 0.9)
            self.read(self.log(checkpoint_announced={"folder": f"at-{self.step}"}))
            for name in ("agent", "code"):
                self.submit(name, self.step)

    def status(self):
        return self.journal.snapshot(status)

    def verdicts(self):
        issued = (record.event for batch in self.writer.records() for record in batch)
        return [
            event for event in issued if event.WhichOneof("kind") in ("verdict_issued", "checkpoint_released")
        ]
