"""Posting changes of state to a URL, from a thread of its own. No message quotes the URL."""

import html
import json
import re
import threading
import time
from base64 import b64encode
from collections import Counter, deque
from collections.abc import Sequence
from datetime import UTC, datetime
from http.client import HTTPException
from typing import Any, Self
from urllib.error import HTTPError
from urllib.parse import unquote, urlsplit
from urllib.request import HTTPRedirectHandler, ProxyHandler, Request, build_opener

import structlog

from holdlight.channel import is_loopback
from holdlight.v1.events_pb2 import Record
from holdlight_sidecar.runs.state import State
from holdlight_sidecar.runs.status import set_statuses
from holdlight_sidecar.server.changes import Transition, transition
from holdlight_sidecar.settings import Settings
from holdlight_sidecar.text import printable
from holdlight_sidecar.views.figures import set_values, verdict_values, warning_values

RETRY_SECONDS = (1, 2, 4, 8, 15, 30, 60, 60, 60, 60)
TIMEOUT_SECONDS = 10
CLOSE_SECONDS = 5
MAX_WAITING = 1000
# Discord takes 2,000 UTF-16 units, and an escaped character or an emoji is two.
DISCORD_CHARACTERS = 1000
OUTCOMES = ("delivered", "failed", "dropped")

logger = structlog.get_logger()


class _NoRedirects(HTTPRedirectHandler):
    """Following one would turn the POST into an empty GET and call it delivered."""

    def redirect_request(self, *_: object) -> None:
        return None


class Webhook:
    """Posts in the log's order, while it is entered as a context."""

    def __init__(self, url: str, *, holds_only: bool = True, pauses: Sequence[float] = RETRY_SECONDS) -> None:
        parts = urlsplit(url)
        self.outcomes = Counter(dict.fromkeys(OUTCOMES, 0))
        self._url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        self._headers = {"Content-Type": "application/json", "User-Agent": "holdlight"}
        if parts.username is not None:
            login = unquote(f"{parts.username}:{parts.password or ''}")
            self._headers["Authorization"] = f"Basic {b64encode(login.encode()).decode()}"
        proxies = ProxyHandler({} if is_loopback(f"{parts.hostname}:0") else None)
        self._opener = build_opener(proxies, _NoRedirects)
        self._holds_only, self._pauses = holds_only, pauses
        self._started_us = time.time_ns() // 1000
        self._waiting: deque[dict[str, Any]] = deque(maxlen=MAX_WAITING)
        self._changed = threading.Condition()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._deliver_all, name="webhook", daemon=True)

    @classmethod
    def from_settings(cls, settings: Settings) -> Self | None:
        url = settings.webhook
        return cls(url.get_secret_value(), holds_only=settings.webhook_holds_only) if url else None

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._closing.set()
            self._changed.notify()
        self._thread.join(CLOSE_SECONDS)
        if self._thread.is_alive():
            logger.warning("stopping with webhook messages undelivered", messages=len(self._waiting) + 1)

    def observe(self, state: State, record: Record) -> None:
        """An observer, since a listener would miss the verdict that a restart owes on its way up."""
        if record.logged_at_us < self._started_us or not (change := transition(state, record)):
            return
        is_news = change.before.hold or change.after.hold or change.before.unguarded != change.after.unguarded
        if self._holds_only and not is_news:
            return
        with self._changed:
            self.outcomes["dropped"] += len(self._waiting) == MAX_WAITING
            self._waiting.append(_message(state, change, record))
            self._changed.notify()

    def _deliver_all(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closing.is_set())
                if not self._waiting:
                    return
                message = self._waiting.popleft()
            self.outcomes["delivered" if self._deliver(message) else "failed"] += 1

    def _deliver(self, message: dict[str, Any]) -> bool:
        request = Request(self._url, json.dumps(message).encode(), self._headers)
        for pause in (*self._pauses, None):
            try:
                self._opener.open(request, timeout=TIMEOUT_SECONDS).close()
                return True
            except HTTPError as error:
                error.close()
                cause, retryable = f"HTTP {error.code}", error.code >= 500 or error.code in (408, 429)
            except (OSError, HTTPException, ValueError) as error:
                # The class alone: the text of these errors can hold the URL.
                cause, retryable = type(getattr(error, "reason", None) or error).__name__, True
            retry = pause if retryable and not self._closing.is_set() else None
            logger.warning("the webhook failed", cause=cause, run=message["run"], retry_in_seconds=retry)
            if retry is None:
                break
            self._closing.wait(retry)
        return False


def _message(state: State, change: Transition, record: Record) -> dict[str, Any]:
    run, after = change.run, change.after
    line = f"{run.label}, step {after.step}: {after.headline}\n{after.summary}"
    return {
        "id": f"{run.id}:{record.seq}",
        "time": datetime.fromtimestamp(record.logged_at_us / 1e6, UTC).isoformat(),
        "run": run.label,
        "run_id": run.id,
        "seed": run.info.seed if run.info.HasField("seed") else None,
        "sweep": run.info.sweep or None,
        "previous_state": change.before.state,
        "previous_stop": change.before.stop,
        **verdict_values(run.verdicts[-1].whole, without=("last_good_path", "sets")),
        "sets": list(map(set_values, set_statuses(state, run))),
        "cause_since_step": run.cause_since_step if after.cause else None,
        "warnings": list(map(warning_values, run.warnings.values())),
        # What Slack shows. It reads <…> as a link or a mention.
        "text": html.escape(printable(line), quote=False),
        # What Discord shows. It reads Markdown, and refuses a message without this field.
        "content": re.sub(r"([\\*_~`|<>\[\]#])", r"\\\1", printable(line)[:DISCORD_CHARACTERS]),
        "allowed_mentions": {"parse": []},
    }
