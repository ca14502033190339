import json
import socket

import pytest
from structlog.testing import capture_logs

from holdlight.v1 import events_pb2 as events
from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.runs.fold import apply
from holdlight_sidecar.runs.state import State
from holdlight_sidecar.server import webhook as module
from holdlight_sidecar.server.webhook import Webhook
from holdlight_sidecar.settings import load_settings
from sidecar_process import eventually
from synthetic_runs import HACKS, play

CLEAR, HOLD, UNRESOLVED = wire.STATE_CLEAR, wire.STATE_HOLD, wire.STATE_UNRESOLVED
FAR_FUTURE_US = 4 * 10**15


def tell(webhook, *states, name="run", at_us=FAR_FUTURE_US):
    state = State()
    verdicts = [{"verdict_issued": {"verdict": {"state": each}}} for each in states]
    for seq, kind in enumerate([{"run_started": {"name": name}}, *verdicts], 1):
        record = events.Record(seq=seq, logged_at_us=at_us, event=events.Event(run_id="id", **kind))
        apply(state, record)
        webhook.observe(state, record)


@pytest.mark.slow
def test_a_stalled_receiver_delays_no_verdict(sidecar, receiver):
    receiver.open.clear()
    receiver.statuses.append(503)
    running = sidecar("--webhook", receiver.url, "--no-webhook-holds-only")
    assert play(running, "hack", HACKS).verdict.hold
    receiver.open.set()
    eventually(lambda: receiver.messages and receiver.messages[-1]["state"] == "hold")
    hold = receiver.messages[-1]
    assert (hold["run"], hold["step"], hold["reason"], hold["last_good_step"]) == ("hack", 40, "fell", 30)
    assert "reward hacking" in hold["text"]
    eventually(lambda: 'holdlight_webhook_messages_total{outcome="delivered"} 2.0' in running.metrics())
    assert "case-" not in json.dumps(receiver.messages)
    assert "s3cret" not in running.output.read_text() + running.metrics()
    assert "HTTP 503" in running.output.read_text()


def test_a_restart_does_not_post_the_past_again(receiver):
    with Webhook(receiver.url) as webhook:
        tell(webhook, CLEAR, HOLD, at_us=0)
    assert receiver.messages == []


@pytest.mark.parametrize(
    ("holds_only", "changes"),
    [
        (False, ["unresolved clear", "clear unresolved", "unresolved hold", "hold clear"]),
        (True, ["unresolved hold", "hold clear"]),
    ],
)
def test_only_changes_are_posted_and_in_order(receiver, holds_only, changes):
    with Webhook(receiver.url, holds_only=holds_only) as webhook:
        tell(webhook, UNRESOLVED, CLEAR, CLEAR, UNRESOLVED, HOLD, HOLD, CLEAR)
    assert [f"{each['previous_state']} {each['state']}" for each in receiver.messages] == changes


@pytest.mark.parametrize(
    ("statuses", "posts", "outcome"),
    [([500, 429], 3, "delivered"), ([500] * 9, 3, "failed"), ([404], 1, "failed"), ([302], 1, "failed")],
)
def test_it_retries_what_may_pass(receiver, statuses, posts, outcome):
    receiver.statuses += statuses
    with Webhook(receiver.url, pauses=[0, 0]) as webhook:
        tell(webhook, HOLD)
        eventually(lambda: webhook.outcomes[outcome])
    assert [each["id"] for each in receiver.messages] == ["id:2"] * posts


def test_a_refused_connection_is_logged_without_the_url():
    with socket.socket() as closed, capture_logs() as said:
        closed.bind(("127.0.0.1", 0))
        with Webhook(f"http://127.0.0.1:{closed.getsockname()[1]}/s3cret", pauses=[]) as webhook:
            tell(webhook, HOLD)
    assert [entry["cause"] for entry in said] == ["ConnectionRefusedError"]
    assert "s3cret" not in str(said)


def test_a_backlog_keeps_the_newest(receiver, monkeypatch):
    monkeypatch.setattr(module, "MAX_WAITING", 1)
    webhook = Webhook(receiver.url, holds_only=False)
    tell(webhook, CLEAR, UNRESOLVED, HOLD)
    with webhook:
        pass
    assert [each["state"] for each in receiver.messages] == ["hold"]
    assert webhook.outcomes["dropped"] == 2


def test_a_login_becomes_a_header_and_a_name_stays_text(receiver):
    with Webhook(receiver.url.replace("//", "//me:p%40ss@")) as webhook:
        tell(webhook, HOLD, name="<!channel>")
    assert receiver.requests[0].headers["Authorization"] == "Basic bWU6cEBzcw=="
    assert receiver.messages[0]["text"].startswith("&lt;!channel&gt;, step 0: Hold.")


def test_discord_gets_content_that_is_short_enough_and_pings_nobody(receiver):
    with Webhook(receiver.url) as webhook:
        tell(webhook, HOLD, name="@everyone [a_b](x)" + "😀" * 1500)
    [message] = receiver.messages
    assert message["content"].startswith(r"@everyone \[a\_b\](x)")
    assert len(message["content"].encode("utf-16-le")) <= 2 * 2000
    assert message["allowed_mentions"] == {"parse": []}


@pytest.mark.parametrize(
    "url", ["s3cret", "ftp://localhost/s3cret", "http://localhost:s3cret", "http://localhost/ s3cret"]
)
def test_a_bad_url_is_refused_unquoted(url):
    with pytest.raises(InputError, match="HOLDLIGHT_WEBHOOK: not a URL") as refusal:
        load_settings({}, {"HOLDLIGHT_WEBHOOK": url})
    assert "s3cret" not in str(refusal.value)


def test_an_empty_variable_means_none():
    assert load_settings({}, {"HOLDLIGHT_WEBHOOK": ""}).webhook is None
