import json
import re
import signal
import socket
import subprocess
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
from prometheus_client.parser import text_string_to_metric_families

import holdlight
from holdlight.v1 import events_pb2 as events
from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.runs.fold import apply
from holdlight_sidecar.runs.state import State
from holdlight_sidecar.server.metrics import runs
from holdlight_sidecar.server.metrics.runs import Tally
from sidecar_process import eventually
from synthetic_runs import HACKS, play, read

ROOT = Path(__file__).resolve().parents[2]
MONITORING = ROOT / "monitoring"
HOUR = 3600


def series(scrape, run=None):
    """Those of one run, or of none, by name and other label values."""
    samples = (sample for family in text_string_to_metric_families(scrape) for sample in family.samples)
    return {
        " ".join(
            [name.removeprefix("holdlight_"), *(labels[key] for key in sorted(labels) if key != "run")]
        ): value
        for name, labels, value, *_ in samples
        if labels.get("run") == run
    }


def test_a_hold_shows_with_its_evidence(sweep):
    expected = {
        "state hold": 1,
        "state clear": 0,
        "state unresolved": 0,
        "run_info 29 three": 1,
        "run_ended": 1,
        "holds_total fell": 1,
        "holds_total slice_fell": 0,
        "transitions_total fell hold": 1,
        "score": pytest.approx(0.1),
        "baseline_difference": pytest.approx(-0.3),
        "training_reward": pytest.approx(0.85),
        "trainer_step": 50,
        "reads_total": 6,
        "rollouts_total": 48,
    }
    seen = series(sweep.metrics(), "seed-29")
    assert {name: seen[name] for name in expected} == expected
    assert seen["difference_low"] < seen["difference"] < seen["difference_high"] < 0


def test_a_run_without_a_score_has_no_score_series(sweep):
    seen = series(sweep.metrics(), "seed-31")
    assert (seen["state unresolved"], seen["failed_reads_total"]) == (1, 1)
    assert not {"score", "difference", "training_reward", "last_read_timestamp_seconds"} & seen.keys()


@pytest.mark.slow
def test_a_kill_changes_no_series_of_a_run(sidecar):
    running = sidecar()
    first = play(running, "back", HACKS, end=False)
    with holdlight.connect(
        running.address, run="back", resume=first.id, resume_step=first.verdict.last_good_step
    ) as run:
        assert run.flush()
        assert series(running.metrics(), "back")["score"] == pytest.approx(0.7)
        read(run, 40, 0.7)
        run.rollouts(47, prompts=["p"], completions=["c"])
    first.close()
    before = series(running.metrics(), "back")
    assert (before["selections_total"], before["read_lag_steps"], before["state hold"]) == (1, 7, 0)
    running.stop(signal.SIGKILL)
    assert series(running.start().metrics(), "back") == before


def test_runs_age_out_and_are_capped_with_holds_kept_longest(monkeypatch):
    state, tally = State(), Tally()

    def log(run_id, **kind):
        record = events.Record(seq=state.seq + 1, event=events.Event(run_id=run_id, **kind))
        apply(state, record)
        tally.observe(state, record)

    def shown(now):
        return [each.labels["run"] for each in next(runs.run_metrics(state, tally, now)).samples[::3]]

    for run_id, name in enumerate(["held", "ended", "silent", "silent", "silent#2"]):
        log(str(run_id), run_started=wire.RunInfo(name=name))
    log("0", verdict_issued=events.VerdictIssued(verdict=wire.Verdict(state=wire.STATE_HOLD)))
    for run_id in "01":
        log(run_id, run_ended=events.RunEnded())
    assert sorted(shown(0.5 * HOUR)) == ["ended", "held", "silent", "silent#2", "silent#2#1"]
    assert sorted(shown(2 * HOUR)) == ["held", "silent", "silent#2", "silent#2#1"]
    assert shown(73 * HOUR) == []
    monkeypatch.setattr(runs, "MAX_RUNS", 1)
    assert shown(0) == ["held"]


@pytest.mark.slow
def test_an_engine_reports_its_work(engine_run):
    own, run = series(engine_run.scrape), series(engine_run.scrape, "tiny")
    [logged] = engine_run.sql("SELECT count(*) AS samples, sum(tokens) AS tokens FROM read_samples")
    assert (own["read_samples_total"], own["read_tokens_total"]) == (logged["samples"], logged["tokens"])
    assert (own["engine_up"], own["engine_starts_total"]) == (1, 1)
    # The baseline counts once, and only the weights were swapped.
    assert (own["read_duration_seconds_count"], own["swap_duration_seconds_count"]) == (3, 1)
    assert own["log_size_bytes"] > 0
    assert run["leaked_cases"] == 1
    assert 0 < run["truncated_ratio"] <= 1
    assert "secret" not in engine_run.scrape.lower()


@pytest.mark.slow
def test_rules_dashboard_and_docs_agree_with_the_exporter(engine_run):
    typed = re.findall(r"# TYPE (\S+)", engine_run.scrape)
    exported = {*typed, "holdlight_webhook_messages_total"}
    assert all(name.startswith("holdlight_") for name in exported)
    for file in ("alerts.yml", "dashboard.json"):
        used = re.findall(r"holdlight_\w+", (MONITORING / file).read_text())
        assert {name.removesuffix("_bucket") for name in used} <= exported
    page = (ROOT / "docs" / "metrics.md").read_text()
    names = {
        re.sub("^holdlight_(set_)?|_low$|_high$", "", name) for name in exported if "_process_" not in name
    }
    assert [name for name in names if not re.search(f"`(set_)?{name}[`{{]", page)] == []


@pytest.mark.slow
def test_promtool_accepts_the_metrics_and_the_rules(program, engine_run, sweep):
    def promtool(*words, given=None):
        done = subprocess.run([program("promtool"), *words], input=given, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    promtool("check", "metrics", given=engine_run.scrape)
    promtool("check", "metrics", given=sweep.metrics())
    promtool("check", "config", MONITORING / "prometheus.yml")
    promtool("test", "rules", MONITORING / "alerts_test.yml")


@pytest.fixture
def prometheus(program, sweep, tmp_path):
    """A real server with the shipped configuration, sped up. Returns a way to ask it queries."""
    config = (MONITORING / "prometheus.yml").read_text().replace("15s", "1s")
    config = config.replace("127.0.0.1:7412", sweep.metrics_address)
    (tmp_path / "prometheus.yml").write_text(config.replace("alerts.yml", str(MONITORING / "alerts.yml")))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [program("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]
    output = tmp_path / "prometheus.log"

    def ask(query):
        url = f"http://{address}/api/v1/query?{urlencode({'query': query})}"
        with build_opener(ProxyHandler({})).open(url) as reply:
            return json.load(reply)["data"]["result"]

    with (
        output.open("w") as log,
        subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=tmp_path, stderr=log) as server,
    ):
        try:
            eventually(lambda: server.poll() is not None or "ready to receive" in output.read_text())
            assert server.poll() is None, output.read_text()
            yield ask
        finally:
            server.kill()


@pytest.mark.slow
def test_prometheus_fires_the_hold_alert_and_answers_the_dashboard(prometheus, sweep, holdlight_says):
    def held():
        alerts = prometheus('ALERTS{alertname="HoldlightHold", alertstate="firing"}')
        return {alert["metric"]["run"] for alert in alerts}

    name = 'paged "at\\night"\n'
    play(sweep, name, HACKS)
    eventually(lambda: name in held())
    assert "seed-29" in held()
    assert "seed-7" not in held()
    holdlight_says("ack", name, "--data", sweep.data)
    eventually(lambda: name not in held())

    empty = set()
    for panel in json.loads((MONITORING / "dashboard.json").read_text())["panels"]:
        for target in panel.get("targets", []):
            query = re.sub(r"\$(run|instance|set)", ".*", target["expr"]).replace("$__rate_interval", "1m")
            if not prometheus(query):
                empty.add(panel["title"])
    # This sidecar has no engine, and so no completions, and its set asks for no pass@k.
    assert empty == {"Engine", "Completion length in tokens", "Truncated, unscorable and no answer", "pass@k"}
