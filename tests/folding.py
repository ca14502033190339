"""Events straight into the fold, with no log. A verdict that falls due is a bare `clear`."""

from holdlight.sweep import fingerprint
from holdlight.v1 import events_pb2 as events
from holdlight_sidecar.runs.fold import apply
from holdlight_sidecar.runs.schedule import next_job
from holdlight_sidecar.runs.state import State
from holdlight_sidecar.runs.status import status

CASES = 10


class Folding:
    def __init__(self, engine="vllm"):
        self.state, self.judged = State(), []
        self.log(sidecar_started={"engine": engine})
        self.log(frozen_set_stored={"fingerprint": "f", "cases": CASES})
        self.declare("p")

    def declare(self, protocol, model="m"):
        self.protocol = protocol
        self.log(protocol_declared={"id": protocol, "frozen_set": "f", "model_digest": model})

    @property
    def protocols(self):
        return {"frozen": self.protocol}

    def log(self, run="", step=0, **kind):
        seq = self.state.seq + 1
        apply(self.state, events.Record(seq=seq, event=events.Event(run_id=run, step=step, **kind)))
        if self.state.due:
            finished = self.state.due.event.read_finished
            read = seq if "scores_submitted" in kind else 0 if finished.failure else finished.read_id
            self.judged.append(step)
            ids = {"read_id": read, "checkpoint_id": finished.checkpoint_id}
            verdict = {
                "step": step,
                "state": "STATE_CLEAR",
                "set": "scores" if "scores_submitted" in kind else "",
            }
            issued = events.Event(run_id=run, step=step, verdict_issued={"verdict": verdict, **ids})
            apply(self.state, events.Record(seq=seq + 1, event=issued))
        return seq

    def start(self, run, name=None, **info):
        self.log(run, run_started={"name": name or run, "sweep": "s", **info})

    def end(self, *runs):
        for run in runs:
            self.log(run, run_ended={})

    def launch(self, seed):
        self.log(seed_launched={"sweep": "s", "seed": seed})

    def exit(self, seed, code=0, **more):
        self.log(seed_exited={"sweep": "s", "seed": seed, "code": code, **more})

    def prompt(self, run, step, text=None, winner=False):
        return self.log(run, step, checkpoint_announced={"prompt": text or f"at {step}", "winner": winner})

    def weights(self, run, step, winner=False):
        files = [{"name": "w", "size": 10, "modified_ns": self.state.seq}]
        return self.log(run, step, checkpoint_announced={"folder": "x", "files": files, "winner": winner})

    def scores(self, run, step):
        return self.log(run, step, scores_submitted={"scale": {"high": 1}})

    def round(self, run, step, sampled="", proposed="", kind="round_logged"):
        self.log(run, step, **{kind: {"sampled": fingerprint(sampled), "proposed": fingerprint(proposed)}})

    def work(self, cases=CASES, digest="", failure=""):
        """Do what the schedule asks until it asks no more. Returns each task, with its run and step."""
        done = []
        while (job := next_job(self.state, self.protocols)) and job.run_id:
            run, checkpoint = job.run_id, job.checkpoint
            step, aside = checkpoint.step if checkpoint else 0, job.task == "complete"
            ids = {"protocol": self.protocol, "checkpoint_id": checkpoint.id if checkpoint else 0}
            if job.task == "time":
                for each in job.prompts:
                    self.log(requests_timed={"sweep": "s", "seconds": [1], **ids, "checkpoint_id": each})
            else:
                read = self.log(run, step, read_started={"aside": aside, **ids})
                whole = aside or not checkpoint or checkpoint.nominated
                self.log(run, step, samples_graded={"read_id": read, "count": CASES if whole else cases})
                how = (
                    {"weights_digest": digest, "failure": failure, "failure_reason": failure} if step else {}
                )
                self.log(run, step, read_finished={"read_id": read, "aside": aside, **ids, **how})
            done += [(job.task, run, step)] * (job.task != "baseline")
            assert len(done) < 100
        return done

    @property
    def sweep(self):
        return status(self.state, self.protocols).sweeps[0]

    @property
    def states(self):
        return {each.name: each.state for each in self.sweep.members}
