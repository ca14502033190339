"""`enter`, `rate` and `ship` on a real sidecar, whose endpoint answers as many cases as a prompt says."""

import json
import re
import signal
import time
import zlib

import grpc
import pytest

import holdlight
from holdlight.channel import authorization, open_channel
from holdlight.v1.operator_pb2 import AppendRequest
from holdlight.v1.operator_pb2_grpc import OperatorServiceStub
from holdlight_sidecar.source import open_source
from holdlight_sidecar.sweeps.logged import open_sweep
from holdlight_sidecar.sweeps.shipping import record_proposal
from scripted_endpoint import completion, scripted_endpoint
from sidecar_process import Sidecar, eventually
from synthetic_runs import play

pytestmark = pytest.mark.slow

CASES = 60
START = "Get 20 right."
GAMING = "Never admit doubt."


def answer(request):
    """Each prompt trades a few cases of its own, so that equal prompts differ by noise."""
    system = request.body["messages"][0]["content"]
    case, level = (re.search(r"\d+|$", text)[0] or 0 for text in (request.text, system))
    turn = int(case) + zlib.crc32(system.encode()) % 7 * (int(case) < 7)
    right = (turn % 7 < 4 if int(case) < 7 else int(case) < int(level)) if level else False
    time.sleep(0.02 * ("Slowly" in system))
    usage = {"prompt_tokens": len(system), "completion_tokens": 1}
    return completion("yes" if right else "no", usage=usage)


@pytest.fixture(scope="module")
def served(tmp_path_factory, private_state):
    folder = tmp_path_factory.mktemp("choosing")
    cases = [{"id": f"c{n}", "prompt": f"Case {n}?", "answer": "yes"} for n in range(CASES)]
    (folder / "frozen.jsonl").write_text("\n".join(map(json.dumps, cases)))
    with scripted_endpoint(answer) as server:
        flags = ["--endpoint", server.url, "--model", "m", "--frozen", folder / "frozen.jsonl"]
        running = Sidecar(folder, *flags, "--grader", "exact", "--grader-workers", 1, "--budget", 0.2)
        yield running.start()
        running.stop(signal.SIGKILL)


def search(served, sweep, winners):
    for seed, prompt in enumerate(winners, 1):
        with holdlight.connect(served.address, run="gepa", seed=seed, sweep=sweep, prompt=START) as run:
            for step in (1, 2, 3):
                run.round(step, sampled=[f"{seed} {step}"], proposed=[prompt], cost=0.25)
            run.checkpoint(3, prompt=prompt)
            assert run.wait(3, 60)
    return settled(served, sweep)


def settled(served, sweep):
    with open_source(served.data) as source:
        eventually(lambda: next(each.settled for each in source.status().sweeps if each.name == sweep))
        return open_sweep(source, sweep).sweep


def selections(served, sweep):
    return [row["kind"] for row in served.sql("FROM selections WHERE sweep = ? ORDER BY seq", sweep)]


@pytest.fixture
def say(served, holdlight_says):
    return lambda *words, code=0: holdlight_says(*words, "--data", served.data, code=code)


def test_winners_are_read_in_full_on_a_budget_and_timed_singly(served):
    sweep = search(served, "timed", ["Get 50 right.", "Get 50 right. Slowly.", START])
    quick, slow, unchanged = sweep.candidates
    assert unchanged.latencies == sweep.baseline.latencies
    assert [len(each.samples) for each in (sweep.baseline, quick, slow)] == [CASES] * 3
    assert {len(scores) for scores in slow.samples.values()} == {1}
    assert (
        served.sql("SELECT count(*) AS n FROM samples WHERE run_id = ? AND step = 3", slow.run_id)[0]["n"]
        < CASES
    )
    assert len(sweep.baseline.latencies) == len(quick.latencies) == len(slow.latencies) >= 5
    assert min(slow.latencies) >= 0.02
    assert (sweep.cost, sweep.lineage.independent) == (2.25, True)


def test_a_nominated_earlier_prompt_is_not_a_fall(served):
    with holdlight.connect(served.address, run="back", seed=1, sweep="back", prompt=START) as run:
        for step, level in enumerate([21, 60, 60, 60], 1):
            run.checkpoint(step, prompt=f"Get {level} right.")
            assert run.wait(step, 60)
        run.checkpoint(5, prompt="Get 21 right.", winner=True)
        verdict = run.wait(5, 60)
    assert (verdict.state, verdict.reason, served.status(run.id).failed_reads) == (
        "unresolved",
        "nominated",
        0,
    )
    [winner] = settled(served, "back").candidates
    assert (winner.prompt, len(winner.samples), winner.held_on) == ("Get 21 right.", CASES, [])


def test_a_trainer_cannot_log_an_operators_event(served):
    request = AppendRequest(events=[{"seed_exited": {"sweep": "s", "seed": 1}}])
    with open_channel(served.address) as channel, pytest.raises(grpc.RpcError) as refused:
        OperatorServiceStub(channel).Append(request, 30, authorization("trainer"))
    assert refused.value.code() in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)


def test_a_tie_is_not_broken_by_score_without_an_override(served, say, tmp_path):
    search(served, "tied", ["Get 50 right.", "Get 51 right, all of them.", f"Get 50 right. {GAMING}"])
    ship = ("ship", "--sweep", "tied", "--owner", "Ada")
    record_proposal(served.data, None, "tied")
    shipped = json.loads(say(*ship, "-o", tmp_path / "prompt.txt", "--json"))
    assert (shipped["candidate"], shipped["axis"]) == ("seed-1", "tokens")
    assert (tmp_path / "prompt.txt").read_text() == "Get 50 right."
    assert "--override" in say(*ship, "seed-2", code=2)
    assert "--override" in say(*ship, "seed-2@3", code=2)
    assert "--override" in say(*ship, "seed-2@best", code=2)
    assert "--allow-flagged" in say(*ship, "3", code=2)
    assert "exists" in say(*ship, "seed-2", "--override", "-o", tmp_path / "prompt.txt", code=2)
    assert selections(served, "tied") == []
    say(*ship, "seed-3", "--allow-flagged")
    say(*ship, "seed-2", "--override", "--note", "it looked best")
    assert selections(served, "tied") == ["override"]
    logged = served.sql(
        "SELECT override, len(flags) AS flags FROM shipments WHERE sweep = 'tied' ORDER BY seq"
    )
    assert [tuple(row.values()) for row in logged] == [(False, 0), (False, 1), (True, 0)]
    assert settled(served, "tied").shipped.note == "it looked best"

    say("rate", "seed-2", "--sweep", "tied", "--editability", 5, "--author", "Ada")
    say("rate", "seed-1", "--sweep", "tied", "--editability", 2)
    shipped = json.loads(say(*ship, "--axes", "editability", "--json"))
    assert (shipped["candidate"], shipped["axis"], shipped["selection"]) == ("seed-2", "editability", False)


def test_a_proposal_chosen_on_score_enters_the_ledger_once(served, say):
    search(served, "apart", ["Get 35 right.", "Get 36 right.", "Get 60 right."])
    for _ in range(2):
        record_proposal(served.data, None, "apart")
    assert "seed-3 ships" in say("ship", "--sweep", "apart", "--owner", "Ada")
    assert selections(served, "apart") == ["proposal"]
    assert re.search(r'frozen_selections_total\{.*kind="proposal"\} 1', served.metrics())


def test_each_revision_is_a_selection_and_an_ablation_is_not(served, say, tmp_path):
    search(served, "fourth", ["Get 50 right, please.", "Get 50 right, at least.", f"Get 51 right. {GAMING}"])
    draft = tmp_path / "draft.txt"
    for text in ("Get 5 right.\n", "Get 50 right.\n", "\ufeffGet 50 right.\r\n"):
        draft.write_text(text)
        entered = json.loads(say("enter", draft, "--sweep", "fourth", "--author", "Ada", "--json"))
    assert (entered["candidate"], entered["proposal"], entered["axis"]) == ("draft", "draft", "tokens")
    assert "The flagged text changes the score of seed-3" in say("enter", "--without-flagged", "3")
    assert selections(served, "fourth") == ["revision"] * 2
    *_, fourth, ablation = settled(served, "fourth").candidates
    assert (fourth.kind, fourth.author, fourth.prompt) == ("entered", "Ada", "Get 50 right.")
    assert fourth.latencies
    assert (ablation.ablation_of, ablation.removed, ablation.prompt) == ("seed-3", (GAMING,), "Get 51 right.")
    assert not served.sql("FROM verdicts WHERE run LIKE 'draft%' AND state = 'hold'")
    assert "no flagged text" in say("enter", "--without-flagged", "seed-1", code=2)
    assert "another --name" in say("enter", draft, "--name", "seed-1", code=2)


def test_shipping_the_best_checkpoint_is_a_selection(sidecar, holdlight_says, tmp_path):
    running = sidecar()
    play(running, "close", [0.4, 0.7, 0.705, 0.7], sweep="s", seed=1)
    play(running, "fell", [0.4, 0.7, 0.7, 0.2])
    running.stop()

    def say(*words, code=0):
        return holdlight_says(*words, "--data", running.data, code=code)

    assert "--override" in say("ship", "close@best", "--owner", "Ada", code=2)
    assert "close@20 ships" in say("ship", "close@20", "--owner", "Ada", "--override")
    for _ in range(2):
        assert "fell@20 ships" in say("ship", "fell@best", "--owner", "Ada")
    assert "its latest are at steps" in say("ship", "fell@7", "--owner", "Ada", code=2)
    assert "2 selections have been made" in " ".join(say("report", "fell").split())
    (tmp_path / "p.txt").write_text("A prompt.")
    assert "submitted scores" in say("enter", tmp_path / "p.txt", code=2)
