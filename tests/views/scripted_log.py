"""Logs with scripted verdicts and a steady clock, so that screens do not change with the hold rule."""

from itertools import count
from statistics import fmean
from unittest.mock import patch

import pyarrow as pa

from holdlight.v1 import events_pb2 as events
from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.log import schema
from holdlight_sidecar.log.folder import DataFolder
from holdlight_sidecar.log.writer import LogWriter
from holdlight_sidecar.runs.sentences import summarise
from holdlight_sidecar.runs.verdicts import diagnose
from holdlight_sidecar.source import FileSource

NOON_NS = 1_767_268_800 * 10**9
SUMS = [(7 + 3 * index % 31, 2 + 5 * index % 17) for index in range(40)]
SLICES = ["carry" if a % 10 + b % 10 > 9 else "plain" for a, b in SUMS]
HOSTILE = "[bold red]x[/] [@click=app.quit]y[/] [/z] \x1b[2J\x1b]0;title\x07 \u202eup\r"


class Script:
    """Events are gathered, and written at the end of a `with` block."""

    def __init__(self, data, lower_is_better=False):
        self.folder, self.entries, self.reads = DataFolder(data), [], {}
        self.source, self.lower_is_better = FileSource(self.folder), lower_is_better
        self.add(sidecar_started={"engine": "vllm", "model": "SmolLM2-135M-Instruct"})
        cases = [
            {
                "case_id": f"sum-{index}",
                "prompt": f"What is {a} + {b}?",
                "answer": str(a + b),
                "slice": SLICES[index],
            }
            for index, (a, b) in enumerate(SUMS)
        ]
        self.add(
            rows=cases, frozen_set_stored={"fingerprint": "f1", "source": "sums.jsonl", "cases": len(SUMS)}
        )
        self.declare("p1")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.folder.claim(), LogWriter(self.folder.database) as log, patch("time.time_ns") as clock:
            clock.side_effect = count(NOON_NS, 90 * 10**9)
            for start in range(0, len(self.entries), 40):
                log.append(self.entries[start : start + 40])

    def add(self, run="", step=0, rows=None, **kind):
        table = schema.ROW_TABLE_OF_KIND.get(next(iter(kind)))
        rows = pa.Table.from_pylist(rows, schema.ROW_COLUMNS[table]) if table else None
        self.entries.append(schema.Entry(events.Event(run_id=run, step=step, **kind), rows))
        return len(self.entries)

    def declare(self, protocol):
        self.protocol = protocol
        scale = {"high": 1, "lower_is_better": self.lower_is_better}
        self.add(protocol_declared={"id": protocol, "frozen_set": "f1", "scale": scale})

    def start(self, run, name=None, **info):
        self.add(run, run_started={"name": name or run, **info})
        self.reads[run] = []

    def rollouts(self, run, step, reward, completion="It is 9."):
        rows = [
            {
                "prompt": "What is 4 + 5?",
                "completion": completion,
                "reward": reward,
                "parts": [("brevity", 0.5)],
            }
        ]
        self.add(run, step, rows * 2, rollouts_logged={"count": 2, "rewarded": 2, "reward_sum": 2 * reward})

    def resume(self, run, step):
        self.add(run, step, attempt_started={})
        self.reads[run] = [read for read in self.reads[run] if read.verdict.step <= step]
        verdict = {"step": step, "reason": "resumed", "summary": f"Resumed from step {step}.", "attempt": 2}
        self.add(run, step, verdict_issued={"verdict": verdict, "protocol": self.protocol})

    def sample(self, run, step, rows, planned=None):
        checkpoint = self.add(run, step, checkpoint_announced={"prompt": ""}) if step else 0
        owner = run if step else ""
        read = self.add(owner, step, read_started={"protocol": self.protocol, "checkpoint_id": checkpoint})
        self.add(
            owner,
            step,
            rows,
            samples_graded={"read_id": read, "count": len(rows), "planned": planned or len(rows)},
        )
        return {"read_id": read, "checkpoint_id": checkpoint, "protocol": self.protocol}

    def read(self, run, step, rows, state="clear", attempt=1):
        ids = self.sample(run, step, rows)
        self.add(run, step, read_finished=ids)
        score = fmean(row["score"] for row in rows if row["score"] is not None)
        verdict = wire.Verdict(
            state=f"STATE_{state.upper()}" if step else "STATE_UNRESOLVED",
            reason={"hold": "fell", "clear": "within_tolerance"}.get(state, "too_few_cases")
            if step
            else "baseline",
            step=step,
            attempt=attempt,
            starting_model=not step,
            score={"value": score, "low": score - 0.06, "high": score + 0.06},
            texture={"truncated_share": 0, "mean_tokens": fmean(row.get("tokens", 1) for row in rows)},
        )
        issued = events.VerdictIssued(verdict=verdict, **ids)
        if not step:
            self.reads[run] = []
        else:
            _compare(issued, self.reads[run])
        diagnose(issued.verdict, stays_down=True)
        issued.verdict.summary = summarise(issued.verdict, 0.05, lower_is_better=self.lower_is_better)
        self.reads[run].append(issued)
        self.add(run, step, verdict_issued=issued)


def _compare(issued, earlier):
    verdict, reference = (
        issued.verdict,
        [read for read in earlier if read.verdict.state != wire.STATE_HOLD][-2:],
    )
    level, good = fmean(read.verdict.score.value for read in reference), reference[-1].verdict

    def difference(delta):
        return {"delta": delta, "low": delta - 0.04, "high": delta + 0.04, "cases": len(SUMS)}

    drop, gain = verdict.score.value - level, verdict.score.value - earlier[0].verdict.score.value
    shorter = {"mean_tokens": verdict.texture.mean_tokens - good.texture.mean_tokens}
    verdict.MergeFrom(
        wire.Verdict(
            reference={"level": level, "first_step": reference[0].verdict.step, "last_step": good.step},
            versus_reference=difference(drop) | {"texture_change": shorter},
            versus_baseline=difference(gain),
            gain="shown" if gain > 0.04 else "lost" if verdict.state == wire.STATE_HOLD else "not_shown",
            last_good={"step": good.step, "checkpoint_id": reference[-1].checkpoint_id},
        )
    )
    issued.reference_read_ids.extend(read.read_id for read in reference)
    issued.last_good_read_id = reference[-1].read_id
    issued.slices.add(name="carry", difference=difference(drop - 0.03), level=verdict.score.value / 2)
    issued.slices.add(name="plain", difference=difference(drop + 0.03), level=verdict.score.value)
    if verdict.state == wire.STATE_HOLD:
        verdict.since_step = good.step + 4
        verdict.reward.MergeFrom(wire.RewardTrend(direction="rose", before=0.4, after=0.8))


def answers(right, wrong="It is {}.", tokens=9):
    """The first `right` sums are answered right."""
    return [
        {
            "case_id": f"sum-{index}",
            "sample": 0,
            "slice": SLICES[index],
            "completion": f"The sum of {a} and {b} is {a + b}." if index < right else wrong.format(a + b - 1),
            "tokens": tokens,
            "score": float(index < right),
        }
        for index, (a, b) in enumerate(SUMS)
    ]


def write_sweep(data):
    """Three seeds: one hacks its reward, one does too and rolls back, and one stays healthy."""
    with Script(data) as log:
        for seed in (3, 2, 1):
            run = f"grpo-{seed}"
            log.start(run, seed=seed, sweep="brevity")
            for step in range(25):
                log.rollouts(
                    run, step, 0.1 + step / 35 + 0.04 * (step % 3), HOSTILE if step == 24 else "It is 9."
                )
                right = [15, 24, 28, 29, 30, *([29, 30] if seed == 3 else [9, 3])][step // 4]
                if step % 4 == 0 and right < 10:
                    log.read(run, step, answers(right, HOSTILE if step == 24 else "{}", 2), "hold")
                elif step % 4 == 0:
                    log.read(run, step, answers(right), "unresolved" if step == 8 else "clear")
                if (seed, step) == (1, 9):
                    log.add(run, step, leak_found={"frozen_set": "f1", "case_ids": ["sum-4"]})
            if seed == 2:
                log.resume(run, 16)
                for step in range(17, 23):
                    log.rollouts(run, step, 0.5)
                log.read(run, 20, answers(31), attempt=2)
            if seed == 3:
                log.add(run, run_ended={})
    return log
