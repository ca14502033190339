"""One run: the verdict, the chart, and the evidence behind the verdict in words and figures."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical

from holdlight.v1 import trainer_pb2 as wire
from holdlight.v1.events_pb2 import SliceDifference
from holdlight.v1.operator_pb2 import SetStatus
from holdlight_sidecar.stats import POOLED
from holdlight_sidecar.text import counted
from holdlight_sidecar.tui import look
from holdlight_sidecar.tui.chart import Chart, Frame, Picture, Series, version_of
from holdlight_sidecar.tui.page import Label, Page, Pane
from holdlight_sidecar.tui.pages import cases
from holdlight_sidecar.tui.session import Question, Session
from holdlight_sidecar.tui.table import Column, Table
from holdlight_sidecar.views.cases import CasePair, Comparison, compare_cases
from holdlight_sidecar.views.figures import lag, life, state_with_advice
from holdlight_sidecar.views.overview import RECENT_READS
from holdlight_sidecar.views.timeline import Moment, RunVerdict, Timeline

PREVIEWED_CASES = 10
LISTED = 40
# Beside the chart a path would wrap, and could not be copied.
PATH_WIDTH = 70


class RunPage(Page, can_focus=True):
    """The headline is the run's. The chart, the details and the cases are those of the set on show."""

    NAME = "Run"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "app.page(2)", "cases", show=False),
        Binding("up,k", "move(-1)", show=False),
        Binding("down,j", "move(1)", show=False),
        Binding("d", "details", "details"),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._headline, self._activity = Label("headline", "line"), Label("activity")
        self._sentences, self._brief = Label("sentences"), Label("brief")
        self._chart, self._details = Chart("chart"), Pane("details")
        self._flips = Table[CasePair](lambda case: case.case_id, "flips")
        self._flips.can_focus = self._flips.marks_cursor = False
        self._sets, self._cautions = Table[SetStatus](lambda own: own.name, "sets"), Label("cautions")
        self._sets.can_focus = False
        self._comparison = Question[Comparison](session)
        self._drawn: tuple[object, ...] = ()
        self._frame: Frame | None = None

    def compose(self) -> ComposeResult:
        yield Horizontal(self._headline, self._activity, classes="line")
        yield from (self._sentences, self._cautions, self._sets)
        yield Horizontal(Vertical(self._chart, self._flips, id="main"), self._details)
        yield self._brief

    def redraw(self) -> None:
        session = self.session
        history, told, seq = session.history, session.verdict, session.seq
        self._activity.say(self._now())
        self._headline.say(
            _state_line(told) if told else Text("No read yet." if history else "Loading…", look.MUTED)
        )
        self._sentences.say(_sentences(told) if told else Text())
        failure = history.run.failure if history and not session.cursor else ""
        cautions = _cautions(failure, history.warnings_at(seq) if history else ())
        self._cautions.display = bool(cautions)
        self._cautions.say(cautions)
        moment = history.latest_verdict(seq, session.set_name) if history else None
        if history and told and moment:
            self._brief.say(_brief(history, moment, seq))
            self._details.say("", _details(history, moment, told, seq, self._details.size.width - 1))
        else:
            self._brief.say(Text())
            self._details.say("", Text())
        self._list_sets(history)
        self._draw_chart(history)
        if self._flips.display:
            self._list_flips(history)

    def back(self) -> bool:
        if showing := self.has_class("detailed"):
            self.action_details()
        return showing

    def action_details(self) -> None:
        self.toggle_class("detailed")
        (self._details if self.has_class("detailed") else self).focus()
        self.call_after_refresh(self.redraw)

    def action_move(self, direction: int) -> None:
        self.session.next_set(direction)

    def on_table_moved(self) -> None:
        if own := self._sets.current:
            self.session.choose_set(own.name)

    def on_resize(self) -> None:
        self.call_after_refresh(self.redraw)

    def on_chart_clicked(self, event: Chart.Clicked) -> None:
        if self._frame:
            first, last = self._frame.steps
            self.session.go_to_step(first + event.share * (last - first))

    def _now(self) -> Text:
        session = self.session
        run, reading = session.run, session.overview.progress
        if run is None or session.cursor:
            return Text()
        # A baseline belongs to no run, and any that has no score yet is waiting for it.
        awaited = (run.id,) if run.scored else (run.id, "")
        if reading and reading.run_id in awaited and session.presence.mode == "live":
            return look.progress(reading, 10 if self.size.width < 120 else 30)
        where = f"{life(run) if run.ended else 'trainer'} at step {run.step:,}"
        return Text(where + (f", {lag(run):,} past the last read" if lag(run) else ""), look.MUTED)

    def _list_sets(self, history: Timeline | None) -> None:
        sets = history.sets(self.session.seq) if history else []
        self.set_class(len(sets) > 1, "several")
        if history and len(sets) > 1:
            self._sets.fill(_set_columns(history, self.session.seq, sets), sets, "", self.session.set_name)
            self._sets.styles.height = len(sets) + 1

    def _draw_chart(self, history: Timeline | None) -> None:
        session = self.session
        if history is None:
            self._drawn = ()
            self._chart.paint(lambda width, height: [])
            return
        latest_reward = history.rewards[-1].total if history.rewards else None
        drawn = (session.set_name, session.cursor, session.place, version_of(history), latest_reward)
        if drawn != self._drawn:
            series, told = Series.of(history, session.seq, session.set_name), session.verdict
            self._drawn, self._frame = drawn, Frame.around([series])
            self._chart.paint(
                Picture(series, self._frame, told.step if told and session.cursor else None).lines
            )

    def _list_flips(self, history: Timeline | None) -> None:
        read = self.session.read
        found = None
        if history and read:
            found = self._comparison.answer(
                read.seq, None, lambda source: compare_cases(source, history, read, limit=PREVIEWED_CASES)
            )
        self._flips.border_title = look.heading(
            look.joined("Flipped cases", cases.tally(found) if found else None)
        )
        self._flips.fill(cases.columns(found), found.cases if found else [], "None." if found else "")


def _set_columns(history: Timeline, seq: int, sets: list[SetStatus]) -> list[Column[SetStatus]]:
    def name(own: SetStatus, _: int) -> Text:
        return Text.assemble(
            look.line(own.name, "bold"), (" watched" if own.role == "watch" else "", look.MUTED)
        )

    def course(own: SetStatus, width: int) -> Text:
        return look.sparkline(history.reads(seq, own.name), width)

    def change(own: SetStatus, _: int) -> Text:
        moved = own.read.versus_baseline
        is_worse = moved.low > 0 if own.scale.lower_is_better else moved.high < 0
        return look.interval(moved, look.BAD) if is_worse else look.gain(own.read)

    def no_answer(own: SetStatus, _: int) -> str:
        output = own.read.texture
        return f"{output.no_answer_share:.0%}" if output.HasField("no_answer_share") else ""

    def step(own: SetStatus, _: int) -> str:
        return f"{own.read.step:,}" if own.HasField("read") else ""

    def score(own: SetStatus, _: int) -> str:
        return look.number(own.read.score.value if own.read.HasField("score") else None)

    def pass_at(own: SetStatus, _: int) -> Text:
        said = (Text.assemble(f"@{at.k} ", look.score(at), " ", look.gain(at)) for at in own.read.pass_at)
        return look.joined(*said)

    widest = max(name(own, 0).cell_len for own in sets)
    columns = [
        Column("set", min(max(widest, 3), 12), name, most=min(widest, 32)),
        Column[SetStatus]("state", 12, lambda own, _: look.advice(own.verdict)),
        Column("step", 6, step, right=True, extra=2),
        Column("score", 6, score, right=True),
    ]
    if any(no_answer(own, 0) for own in sets):
        columns.append(Column("no answer", 9, no_answer, right=True, extra=1))
    reads = min(max(len(history.of_set(own.name)) for own in sets), RECENT_READS)
    columns += [Column("against the baseline", 23, change), Column("reads", 7, course, most=reads)]
    if any(own.read.pass_at for own in sets):
        columns.append(Column("pass@k, and against the baseline", 48, pass_at, most=150, extra=3))
    return columns


def _state_line(told: RunVerdict) -> Text:
    verdict, colour = told.verdict, look.COLOURS[told.state]
    name = state_with_advice(verdict).upper()
    badge = f" {look.SYMBOLS[told.state]} {name} ", f"bold {look.BACKGROUND} on {colour}"
    held = verdict if told.state == "hold" else wire.Verdict()
    where = "all sets together" if held.set == POOLED else held.set
    return Text.assemble(badge, " ") + look.joined(
        look.line(held.diagnosis, f"bold {colour}"),
        look.line(f"on {where}", colour) if len(held.sets) > 1 else None,
        look.line(f"slice {held.slice}", colour) if held.slice else None,
        "starting model" if verdict.starting_model else f"step {told.step:,}",
        f"attempt {verdict.attempt}" if verdict.attempt > 1 else None,
    )


def _sentences(told: RunVerdict) -> Text:
    verdict = told.verdict
    return Text("\n").join([look.line(verdict.headline, "bold"), look.block(verdict.summary, look.MUTED)])


def _cautions(failure: str, warnings: Sequence[wire.RolloutWarning]) -> Text:
    """A line for each thing that is amiss, whatever the state."""
    lines = [look.line(f"✗ The run was cut short: {failure}", look.DOUBT)] if failure else []
    return Text("\n").join([*lines, *(look.warning(each.text) for each in warnings)])


def _brief(history: Timeline, moment: Moment, seq: int) -> Text:
    """Two lines, for a terminal with no room for the details."""
    leaks = history.leaks_of(moment.set, seq)
    output = [Text.assemble((f"{name} ", look.MUTED), value) for name, value in _output(moment.verdict)]
    leaked = Text.assemble(("leaks ", look.MUTED), (f"{len(leaks):,}", look.DOUBT if leaks else look.INK))
    worst = [
        Text.assemble(look.line(part.name, look.INK), " ", _level(part), _change(part.difference, moment))
        for part in moment.issued.slices[:6]
    ]
    lines = [look.joined(leaked if moment.frozen_set else None, *output)]
    if worst:
        lines.append(Text.assemble(("worst slices ", look.MUTED), look.joined(*worst)))
    return Text("\n").join(lines)


def _details(history: Timeline, moment: Moment, told: RunVerdict, seq: int, width: int) -> Text:
    """`moment` is the verdict on the set on show, and `told` is the run's."""
    leaks = history.leaks_of(moment.set, seq)
    figures = [*_figures(moment), *_last_good(told.verdict, width)]
    sections = {
        f"This read of {moment.set}" if len(history.run.sets) > 1 else "This read": [
            Text.assemble((f"{name:<14}", look.MUTED), value) for name, value in figures
        ],
        "Slices, worst first": list(_slices(moment, width)),
        f"Leaks: {len(leaks):,}" if leaks else "Leaks: none found": [
            _at_step(leak.step, look.line(leak.case_id)) for leak in reversed(leaks)
        ],
        "History": _story(history, seq),
    }
    lines = []
    for title, entries in sections.items():
        if entries or (title.startswith("Leaks") and moment.frozen_set):
            more = [Text(f"and {len(entries) - LISTED:,} more", look.MUTED)] if len(entries) > LISTED else []
            lines += [look.line(title, f"bold {look.SCORE}"), *entries[:LISTED], *more, Text()]
    return Text("\n").join(lines[:-1])


def _figures(moment: Moment) -> Iterator[tuple[str, Text | str]]:
    verdict, number = moment.verdict, look.number
    yield "logged", look.clock(moment.logged_at_us)
    yield "reason", look.line(verdict.reason.replace("_", " "))
    if verdict.HasField("score"):
        yield "score", look.score(verdict)
    if verdict.HasField("reference"):
        first, last = verdict.reference.first_step, verdict.reference.last_step
        steps = f" from step {first:,}" if first == last else f" from steps {first:,}–{last:,}"
        yield "reference", Text.assemble(number(verdict.reference.level), (steps, look.MUTED))
    if verdict.HasField("versus_reference"):
        change = verdict.versus_reference
        yield "vs reference", look.interval(change, look.COLOURS[moment.state])
        yield "paired cases", f"{change.cases:,}"
    if verdict.HasField("versus_baseline"):
        yield "vs baseline", Text.assemble(look.gain(verdict), " ", look.gain_word(verdict))
    for each in verdict.pass_at:
        yield f"pass@{each.k}", look.score(each)
        if each.HasField("versus_baseline"):
            yield "  vs baseline", look.gain(each)
    if verdict.HasField("resolvable"):
        yield "resolves", f"a drop of {number(verdict.resolvable)}"
    if verdict.reward.direction:
        yield "reward", f"{number(verdict.reward.before)} → {number(verdict.reward.after)}"
    yield from _output(verdict)
    if verdict.identical_weights:
        yield "weights", Text("identical to those read before", look.DOUBT)


def _last_good(verdict: wire.Verdict, width: int) -> Iterator[tuple[str, Text | str]]:
    if verdict.HasField("reads_until_stop"):
        yield "a stop", f"if it lasts {counted(verdict.reads_until_stop, 'more read')}"
    if verdict.HasField("last_good"):
        good = verdict.last_good
        yield "last good", "the starting model" if good.starting_model else f"step {good.step:,}"
        if good.path and width >= PATH_WIDTH:
            yield "kept in", look.line(good.path, look.MUTED)


def _output(verdict: wire.Verdict) -> Iterator[tuple[str, Text]]:
    """What can move a score without the policy's skill moving, each after its value in the reference."""
    optional = [
        ("no answer", "no_answer_share", ".0%"),
        ("truncated", "truncated_share", ".0%"),
        ("tokens", "mean_tokens", ".1f"),
    ]
    known = [each for each in optional if verdict.texture.HasField(each[1])]
    if verdict.HasField("texture"):
        known.append(("unscorable", "unscorable_share", ".0%"))
    for name, field, form in known:
        now = getattr(verdict.texture, field)
        before = f"{abs(now - getattr(verdict.versus_reference.texture_change, field)):{form}}"
        earlier = f"{before} → " if before != f"{now:{form}}" else ""
        yield name, Text.assemble((earlier, look.MUTED), (f"{now:{form}}", look.INK))


def _colour(change: wire.Difference, moment: Moment) -> str:
    if change.low <= 0 <= change.high:
        return look.MUTED
    return look.GOOD if (change.delta > 0) != moment.scale.lower_is_better else look.BAD


def _level(part: SliceDifference) -> str:
    """Logs of format 1 do not have it."""
    return f"{look.number(part.level)} " if part.HasField("level") else ""


def _change(change: wire.Difference, moment: Moment) -> Text:
    return Text(look.number(change.delta, "+"), _colour(change, moment))


def _slices(moment: Moment, width: int) -> Iterator[Text]:
    changes = [part.difference for part in moment.issued.slices]
    for part in moment.issued.slices:
        name = look.line(f"■ {part.name}" if part.name == moment.issued.slice else part.name)
        name.truncate(13, overflow="ellipsis", pad=True)
        colour = _colour(part.difference, moment)
        figures = look.interval(part.difference, colour)
        figures.truncate(24, overflow="ellipsis", pad=True)
        said = Text.assemble(name, " ", _level(part), figures)
        yield said + look.whiskers(part.difference, changes, min(max(width - said.cell_len, 3), 41), colour)


def _story(history: Timeline, until_seq: int) -> list[Text]:
    """The changes of state, resumes, acknowledgements and warnings, newest first."""
    verdicts = history.verdicts
    changes = (
        now
        for before, now in pairwise(verdicts)
        if (now.verdict.state, now.verdict.stop) != (before.verdict.state, before.verdict.stop)
    )
    entries = [
        (each.seq, each.step, look.advice(each.verdict))
        for each in [*verdicts[:1], *changes]
        if each.verdict.reason not in ("resumed", "acknowledged")
    ]
    for resume in history.resumes:
        launched = resume.launch and f"launched again as {resume.launch}"
        how = launched or f"resumed as attempt {resume.attempt}"
        entries.append((resume.seq, resume.step, look.line(f"↺ {how}")))
    for each in history.acknowledgements:
        note = f": {each.note}" if each.note else ""
        entries.append((each.seq, each.step, look.line(f"◆ acknowledged by {each.by}{note}")))
    for change in history.warnings:
        said = f"warning of {change.warning.kind.replace('_', ' ')}"
        line = look.warning(said) if change.active else look.line(f"{said} ended")
        entries.append((change.seq, change.step, line))
    entries.sort(key=lambda entry: -entry[0])
    return [_at_step(step, what) for seq, step, what in entries if seq <= until_seq]


def _at_step(step: int, what: Text) -> Text:
    return Text.assemble((f"step {step:<8,} ", look.MUTED), what)
