"""The cases that flipped, with both completions side by side."""

from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal

from holdlight_sidecar.tui import look
from holdlight_sidecar.tui.page import Label, ListPage, Pane
from holdlight_sidecar.tui.session import Question, Session
from holdlight_sidecar.tui.table import Column, Table
from holdlight_sidecar.views.cases import (
    EVERY_CHANGE,
    FLIPS,
    Answer,
    CasePair,
    Change,
    Comparison,
    compare_cases,
)
from holdlight_sidecar.views.prompts import last_turn, question

_FILTERS: dict[str, tuple[Change, ...]] = {
    "flipped": FLIPS,
    "worse": ("worse",),
    "better": ("better",),
    "unscorable": ("unscorable",),
    "all": EVERY_CHANGE,
}
_MARKS: dict[Change, tuple[str, str]] = {
    "worse": ("▼", look.BAD),
    "unscorable": ("!", look.DOUBT),
    "better": ("▲", look.GOOD),
    "same": ("=", look.MUTED),
    "unpaired": ("·", look.MUTED),
}


def tally(found: Comparison) -> Text:
    counted = [(change, *_MARKS[change]) for change in EVERY_CHANGE if found.counts[change]]
    return look.joined(*(Text(f"{mark} {found.counts[name]:,} {name}", ink) for name, mark, ink in counted))


def columns(found: Comparison | None) -> list[Column[CasePair]]:
    listed = found.cases if found else []
    longest = max((len(case.case_id) + 2 for case in listed), default=0)
    shown = [Column[CasePair]("case", 8, _name, most=min(longest, 40))]
    if any(case.slice for case in listed):
        shown.append(Column("slice", 10, lambda case, _: look.line(case.slice, look.MUTED), extra=2))
    shown += [
        Column("usual", 5, lambda case, _: Text(_score(case.usual), look.MUTED), right=True, extra=1),
        Column("was", 4, lambda case, _: _score(case.before.score if case.before else None), right=True),
        Column("now", 4, lambda case, _: Text(_score(case.now.score), _MARKS[case.change][1]), right=True),
    ]
    if any(case.prompt for case in listed):
        shown.append(Column("prompt", 18, lambda case, _: question(case.prompt or ""), most=400))
    if any(case.now.completion is not None for case in listed):
        shown += [
            Column(
                "said before",
                20,
                lambda case, _: last_turn(case.before.completion or "") if case.before else "",
                most=400,
                extra=4,
            ),
            Column("says now", 14, lambda case, _: last_turn(case.now.completion or ""), most=400),
        ]
    return shown


class CasesPage(ListPage[CasePair]):
    """The cases of the set on show, in its latest read."""

    NAME = "Cases"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("f", "filter", "filter")]

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.table, self._tally = Table(lambda case: case.case_id), Label(classes="line caption")
        self._prompt, self._before, self._now = Pane("prompt"), Pane("before"), Pane("now")
        self._comparison = Question[Comparison](session)
        self._filters = list(_FILTERS)
        self._selected: str | None = None

    def compose(self) -> ComposeResult:
        yield from (self._tally, self.search_box, self.table, self._prompt)
        yield Horizontal(self._before, self._now, classes="panes")

    def redraw(self) -> None:
        history, search, name = self.session.history, self.search, self._filters[0]
        read = self.session.read
        found, empty, caption = None, "No read yet." if history and not read else "Loading…", Text()
        if history and read:
            found = self._comparison.answer(
                read.seq,
                (search, name),
                lambda source: compare_cases(source, history, read, changes=_FILTERS[name], search=search),
            )
        if history and found and read:
            empty = "No case matches. Press f for another filter."
            part = f"{len(found.cases):,} of " if len(found.cases) < found.matching else ""
            listed = Text(f"{name}: {part}{found.matching:,}", f"bold {look.SCORE}")
            of_set = look.line(read.set, "bold") if len(history.run.sets) > 1 else None
            caption = look.joined(of_set, f"step {read.step:,}", listed, tally(found))
        self._tally.say(caption)
        self.table.fill(columns(found), found.cases if found else [], empty, self._selected)
        self._show(self.table.current)

    def on_table_moved(self) -> None:
        case = self.table.current
        self._selected = case.case_id if case else None
        self._show(case)

    def on_table_picked(self) -> None:
        self._now.focus()

    def action_filter(self) -> None:
        self._filters.append(self._filters.pop(0))
        self.redraw()

    def _show(self, case: CasePair | None) -> None:
        if case is None:
            for pane in (self._prompt, self._before, self._now):
                pane.say("", Text())
            return
        title = look.joined(
            look.line(case.case_id, "bold"),
            look.line(case.slice, look.MUTED),
            Text("leaked into training, left out of the evidence", look.DOUBT) if case.leaked else None,
        )
        text = (
            look.chat(case.prompt)
            if case.prompt
            else Text("This score was submitted without its prompt.", look.MUTED)
        )
        if case.answer is not None:
            text = Text.assemble(text, ("\nanswer: ", look.MUTED), look.block(case.answer, look.GOOD))
        self._prompt.say(title, text)
        self._before.say(*_side("reference", case.before, look.INK))
        self._now.say(*_side("current", case.now, _MARKS[case.change][1]))


def _side(name: str, answer: Answer | None, colour: str) -> tuple[Text, Text]:
    if answer is None:
        return Text(name), Text("The reference has no read of this case.", look.MUTED)
    score = Text(f"score {_score(answer.score)}", f"bold {colour}")
    text = Text()
    if answer.found_answer is not None:
        found = look.line(answer.found_answer, "bold") or Text("none", look.DOUBT)
        text += Text.assemble(("answer found: ", look.MUTED), found, "\n")
    if answer.reasoning:
        text += Text.assemble(("reasoning\n", look.SCORE), look.block(answer.reasoning, look.MUTED))
        text.append("\nreply\n", look.SCORE)
    text += look.chat(answer.completion or "")
    if answer.completion == "":
        text.append("(an empty completion)", look.MUTED)
    if answer.truncated:
        text.append("\n(cut off at the token limit)", look.DOUBT)
    if answer.fault:
        text += look.block(f"\n(unscorable: {answer.fault})", look.DOUBT)
    return look.joined(name, f"step {answer.step:,}", score), text


def _name(case: CasePair, _: int) -> Text:
    mark, colour = _MARKS[case.change]
    return Text.assemble((f"{mark} ", colour), look.line(case.case_id, "strike" if case.leaked else ""))


def _score(score: float | None) -> str:
    return "–" if score is None else f"{round(score, 2 if abs(score) < 10 else 0) + 0:g}"
