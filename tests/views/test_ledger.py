from holdlight.v1.events_pb2 import Event
from holdlight_sidecar.recording import record
from holdlight_sidecar.sweeps.logged import open_sweep
from holdlight_sidecar.views.wear import wear
from views.scripted_log import SUMS, Script, answers


def test_the_ledger_follows_the_cases_that_survive_an_edit(tmp_path):
    old = [(f"sum-{n}", f"What is {a} + {b}?", str(a + b)) for n, (a, b) in enumerate(SUMS)]
    fresh = [(case_id, f"Name colour {case_id}", "12") for case_id, *_ in old]
    edits = {
        "renumbered": [(f"new-{case_id}", f" {prompt.upper()}", answer) for case_id, prompt, answer in old],
        "reworded": [(case_id, f"{prompt} Be brief.", answer) for case_id, prompt, answer in old],
        "half": old[:20] + fresh[20:],
        "unrelated": fresh,
    }
    with Script(tmp_path) as log:
        for pick in range(12):
            options = [f"{pick} {n}" for n in range(4)]
            log.add(
                selection_made={"kind": "revision", "options": options, "noise": 0.02, "frozen_set": "f1"}
            )
        for name, cases in edits.items():
            rows = [dict(zip(("case_id", "prompt", "answer"), case, strict=True)) for case in cases]
            log.add(rows=rows, frozen_set_stored={"fingerprint": name, "cases": 40})
    found = {each.frozen_set: each.ledger for each in wear(log.source)}
    assert {
        name: (each.selections, round(each.optimism, 3), each.replace) for name, each in found.items()
    } == {
        "f1": (12, 0.045, True),
        "renumbered": (12, 0.045, True),
        "reworded": (12, 0.045, True),
        "half": (12, 0.022, False),
        "unrelated": (0, 0, False),
    }
    assert "up to 20 of its 40 cases" in " ".join(found["half"].sentences)
    assert "Replace the set" in found["f1"].sentences[-1]


def test_a_sweep_leaves_out_leaked_cases_and_shows_what_it_cannot_compare(tmp_path):
    with Script(tmp_path) as log:
        unscorable = [row | {"score": None} for row in answers(0)]
        for seed, rows in enumerate([answers(30), answers(31)[:10], answers(32), unscorable]):
            log.start(run := f"r{seed}", seed=seed, sweep="s")
            log.read(run, 0, answers(20))
            log.add(run, 4, read_finished=log.sample(run, 4, rows))
            log.add(run, 4, verdict_issued={"checkpoint_id": len(log.entries) - 3})
            if seed != 2:
                log.add(run, run_ended={})
        log.add("r0", leak_found={"frozen_set": "f1", "case_ids": ["sum-0"]})
    once = Event(sender="once", number=1, candidate_rated={"sweep": "s", "run_id": "r0", "editability": 4})
    assert [record(tmp_path, None, once) for _ in range(2)] == [True, False]
    sweep = open_sweep(log.source, "s").sweep
    [winner] = sweep.candidates
    assert (winner.name, winner.rating, len(winner.samples), len(sweep.baseline.samples)) == ("r0", 4, 39, 39)
    assert [(each.name, each.state) for each in sweep.missing] == [
        ("r1", "running"),
        ("r2", "running"),
        ("r3", "failed"),
    ]


def test_a_rollback_by_nomination_wears_the_set_though_its_run_never_resumed(tmp_path):
    with Script(tmp_path) as log:
        log.start("r")
        log.read("r", 0, answers(20))
        for step in (1, 2):
            log.add("r", step, checkpoint_announced={"prompt": f"at {step}"})
        hold = {"state": "STATE_HOLD", "step": 2, "since_step": 2, "last_good": {"step": 1}}
        log.add("r", 2, verdict_issued={"verdict": hold})
        log.add("r", 3, checkpoint_announced={"prompt": "at 1", "winner": True})
    [worn] = wear(log.source)
    assert worn.ledger.by_kind == {"rollback": 1}
