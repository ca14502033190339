"""The run's latest training rollouts, and the event log."""

import json
from collections.abc import Hashable
from typing import Any, ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal

from holdlight_sidecar.log.queries import Queries, latest_events, latest_rollouts
from holdlight_sidecar.text import counted
from holdlight_sidecar.tui import look
from holdlight_sidecar.tui.page import Label, ListPage, Pane
from holdlight_sidecar.tui.session import Question, Session
from holdlight_sidecar.tui.table import Column, Table
from holdlight_sidecar.views.prompts import last_turn, question

Row = dict[str, Any]
"""A rollout or an event, with the columns that the log's query gives it."""
SHOWN_ROWS = 200
# Rollouts are the bulk of a log, so only a run's last uploads are looked at.
RECENT_UPLOADS = 64
_KIND_COLOURS = {
    "verdict_issued": look.SCORE,
    "hold_acknowledged": look.SCORE,
    "warning_changed": look.DOUBT,
    "leak_found": look.DOUBT,
    "rollouts_dropped": look.DOUBT,
    "checkpoint_skipped": look.DOUBT,
    "upload_rejected": look.BAD,
}


class StreamPage(ListPage[Row]):
    """Newest first. It follows the log while the cursor is on the first row, and stands still to be read."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.table, self.caption = Table(_key), Label(classes="line caption")
        self._rows: Question[list[Row]] = Question(session)
        self._subject: Hashable = None
        self._seq = 0

    def redraw(self) -> None:
        session, subject = self.session, (self.scope(), self.session.cursor, self.search)
        current, is_reading = self.table.current, isinstance(self.screen.focused, Pane)
        paused = subject == self._subject and (self.table.cursor > 0 or is_reading)
        if not paused:
            self._subject, self._seq = subject, session.seq
        scope, seq, search = self.scope(), self._seq, self.search
        rows = self._rows.answer(
            subject[:2], (seq, search), lambda source: self.load(source, scope, seq, search)
        )
        empty = "Loading…" if rows is None else "Nothing matches." if search else "None yet."
        self.table.fill(self.columns(), rows or [], empty, _key(current) if paused and current else None)
        moving = session.presence.mode == "live" and not session.cursor
        note = Text("paused: g follows again", look.DOUBT) if paused else Text("following", look.MUTED)
        self.caption.say(look.joined(self.describe(len(rows or [])), note if moving else None))
        self.show(self.table.current)

    def on_table_moved(self) -> None:
        self.redraw()

    def on_table_picked(self) -> None:
        self.query(Pane).last().focus()

    def scope(self) -> str | None:
        return self.session.run_id

    def load(self, source: Queries, scope: str | None, seq: int, search: str) -> list[Row]:
        raise NotImplementedError

    def describe(self, rows: int) -> str:
        raise NotImplementedError

    def columns(self) -> list[Column[Row]]:
        raise NotImplementedError

    def show(self, row: Row | None) -> None:
        raise NotImplementedError


class RolloutsPage(StreamPage):
    """The run's latest training rollouts, with the chosen one in full."""

    NAME = "Rollouts"

    def compose(self) -> ComposeResult:
        self._prompt, self._completion = Pane("asked"), Pane("completion")
        yield from (self.caption, self.search_box, self.table)
        yield Horizontal(self._prompt, self._completion, classes="panes")

    def load(self, source: Queries, scope: str | None, seq: int, search: str) -> list[Row]:
        return latest_rollouts(
            source, scope or "", seq, uploads=RECENT_UPLOADS, search=search, limit=SHOWN_ROWS
        )

    def describe(self, rows: int) -> str:
        return f"the latest {counted(rows, 'training rollout')}"

    def columns(self) -> list[Column[Row]]:
        return [
            Column("step", 7, lambda row, _: f"{row['step']:,}", right=True),
            Column("reward", 7, lambda row, _: Text(look.number(row["reward"]), look.REWARD), right=True),
            Column("prompt", 20, lambda row, _: look.line(question(row["prompt"]), look.MUTED), most=400),
            Column("completion", 20, lambda row, _: last_turn(row["completion"] or ""), most=400),
        ]

    def show(self, row: Row | None) -> None:
        self._prompt.say("prompt", look.chat(row["prompt"]) if row else Text())
        if row is None:
            self._completion.say("completion", Text())
            return
        parts = (look.line(f"{name} {look.number(value)}", look.REWARD) for name, value in row["parts"])
        text = Text.assemble(look.chat(row["completion"] or ""), "\n\n", look.joined(*parts))
        self._completion.say(f"completion · reward {look.number(row['reward'])}", text)


class EventsPage(StreamPage):
    """The latest events, with the fields of the chosen one."""

    NAME = "Events"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("f", "filter", "filter")]
    _of_all_runs = False

    def compose(self) -> ComposeResult:
        self._detail = Pane("detail")
        yield from (self.caption, self.search_box, self.table, Horizontal(self._detail, classes="panes"))

    def action_filter(self) -> None:
        self._of_all_runs = not self._of_all_runs
        self.redraw()

    def scope(self) -> str | None:
        return None if self._of_all_runs else self.session.run_id

    def load(self, source: Queries, scope: str | None, seq: int, search: str) -> list[Row]:
        return latest_events(source, scope, seq, search=search, limit=SHOWN_ROWS)

    def describe(self, rows: int) -> str:
        return f"the latest {counted(rows, 'event')} of {'this run' if self.scope() else 'all runs'}"

    def columns(self) -> list[Column[Row]]:
        runs = self.session.overview.runs

        def label(row: Row, _: int) -> str:
            return runs[row["run_id"]].label if row["run_id"] in runs else ""

        return [
            Column("seq", 7, lambda row, _: Text(str(row["seq"]), look.MUTED), right=True, extra=1),
            Column("logged", 15, lambda row, _: Text(look.clock(row["logged_at_us"]), look.MUTED)),
            *([] if self.scope() else [Column("run", 12, label, most=24)]),
            Column("step", 6, lambda row, _: f"{row['step']:,}" if row["run_id"] else "", right=True),
            Column("event", 20, lambda row, _: look.line(_kind(row), _KIND_COLOURS.get(row["kind"], ""))),
            Column("", 16, lambda row, _: _gist(row), most=400),
        ]

    def show(self, row: Row | None) -> None:
        text = look.block(json.dumps(json.loads(row["detail"]), indent=2, ensure_ascii=False) if row else "")
        text.highlight_regex(r'(?m)^ *"\w+":', look.MUTED)
        self._detail.say(f"{row['seq']} · {_kind(row)}" if row else "", text)


def _key(row: Row) -> Hashable:
    return row["seq"], row.get("position")


def _kind(event: Row) -> str:
    return str(event["kind"]).replace("_", " ")


def _gist(event: Row) -> Text:
    fields = json.loads(event["detail"])
    if verdict := fields.get("verdict"):
        state = verdict["state"].removeprefix("STATE_").lower()
        return Text.assemble(
            look.state(state), " ", look.joined(look.line(verdict.get("set")), look.line(verdict["summary"]))
        )
    if warning := fields.get("warning"):
        return look.line(f"{'began' if fields['active'] else 'ended'}: {warning['text']}")
    said = {name: f"{value:.4g}" if isinstance(value, float) else value for name, value in fields.items()}
    brief = (f"{name}={value}" for name, value in said.items() if value and not isinstance(value, dict))
    return look.line(" ".join(brief), look.MUTED)
