"""A sweep's seeds side by side, never ranked, its report's conclusion, and the wear of each frozen set."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from pathlib import PurePath

from rich.text import Text
from textual.app import ComposeResult

from holdlight_sidecar.runs.state import RunState
from holdlight_sidecar.source import Source
from holdlight_sidecar.text import counted
from holdlight_sidecar.tui import look
from holdlight_sidecar.tui.chart import Chart, Frame, Picture, Series, version_of
from holdlight_sidecar.tui.page import Label, Page
from holdlight_sidecar.tui.pages import runs
from holdlight_sidecar.tui.session import Question, Session
from holdlight_sidecar.tui.table import Column, Table
from holdlight_sidecar.views.wear import Wear, wear

NARROWEST_CHART = 26
MOST_CHARTS = 6
LISTED_SETS = 3
# Wear and the conclusion read much of the log, so they are not worked out again for each new verdict.
WEAR_SECONDS = 10


class SweepsPage(Page):
    NAME = "Sweeps"
    OF_ONE_RUN = False

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.table = Table[RunState](lambda run: run.id)
        self._charts, self._wear_label = Chart(), Label("wear")
        self._wear = Question[list[Wear]](session)
        self._conclusion_label, self._conclusion = Label("conclusion"), Question[Text](session)
        self._wear_seq = 0
        self._drawn: Sequence[object] = []

    def compose(self) -> ComposeResult:
        yield from (self.table, self._conclusion_label, self._charts, self._wear_label)

    def on_mount(self) -> None:
        self.set_interval(WEAR_SECONDS, self._recount)

    def take_focus(self) -> None:
        self._recount()
        self.table.focus()

    def redraw(self) -> None:
        everything = self.session.overview.sweeps()
        sweeps = {name: [run for run in seeds if not run.hidden] for name, seeds in everything.items()}
        members = [run for seeds in reversed(sweeps.values()) for run in seeds]
        empty = "No sweep yet. Runs join one with holdlight.connect(…, sweep=NAME, seed=N)."
        self.table.fill(_columns(members), members, empty, self.session.run_id)
        self.table.styles.height = max(len(members), 1) + 1
        if run := self.table.current:
            self.session.choose(run.id)
            name = run.info.sweep
            self._draw(sweeps[name], run)
            version = self._wear_seq, sum(each.ended for each in sweeps[name])
            concluded = self._conclusion.answer(name, version, partial(_conclude, name))
            self._conclusion_label.say(concluded or Text())
        sets = self._wear.answer("wear", self._wear_seq, wear) or []
        sets = sorted(sets, key=lambda each: (self.session.run_id not in each.run_ids, -each.ledger.optimism))
        self._wear_label.say(Text("\n").join(map(_worn, sets[: max(self.size.height // 7, LISTED_SETS)])))

    def on_table_moved(self) -> None:
        if run := self.table.current:
            self.session.choose(run.id)
            self.redraw()

    def on_resize(self) -> None:
        self.redraw()

    def _recount(self) -> None:
        if self.display and self._wear_seq != self.session.overview.seq:
            self._wear_seq = self.session.overview.seq
            self.session.changed()

    def _draw(self, seeds: list[RunState], chosen: RunState) -> None:
        fit = min(max(self.size.width // NARROWEST_CHART, 1), MOST_CHARTS)
        first = min(seeds.index(chosen) // fit * fit, max(len(seeds) - fit, 0))
        loaded = [
            (run, history) for run in seeds[first : first + fit] if (history := self.session.timeline(run.id))
        ]
        drawn = [chosen.id, *(version_of(history) for _, history in loaded)]
        if drawn != self._drawn:
            self._drawn = drawn
            shown = [(_title(run, seeds, run is chosen), Series.of(each, each.seq)) for run, each in loaded]
            self._charts.paint(partial(_side_by_side, shown))


def _columns(members: list[RunState]) -> list[Column[RunState]]:
    changes = [run.scored.versus_baseline for run in members if run.scored]

    def whiskers(run: RunState, width: int) -> Text:
        if not (run.scored and run.scored.HasField("versus_baseline")):
            return Text()
        return look.whiskers(run.scored.versus_baseline, changes, width, look.SCORE)

    longest = max((len(run.info.sweep) for run in members), default=0)
    return [
        Column("sweep", min(max(longest, 5), 12), lambda run, _: run.info.sweep, most=min(longest, 32)),
        Column("seed", 4, lambda run, _: "–" if run.seed is None else str(run.seed), right=True, most=6),
        replace(runs.name_column(members), extra=1),
        runs.STATE,
        runs.step_column(members),
        runs.SCORE,
        runs.GAIN,
        runs.GAIN_WORD,
        Column("", 15, whiskers, most=61, extra=3),
    ]


def _title(run: RunState, sweep: list[RunState], chosen: bool) -> Text:
    is_told_by_seed = run.seed is not None and sum(each.seed == run.seed for each in sweep) == 1
    name = look.line(
        f"seed {run.seed}" if is_told_by_seed else run.label, "bold reverse" if chosen else "bold"
    )
    return Text.assemble(" ", name, " ", look.run_state(run))


def _side_by_side(shown: list[tuple[Text, Series]], width: int, height: int) -> list[Text]:
    if not shown:
        return []
    frame, each = Frame.around([series for _, series in shown]), width // len(shown)
    charts = [[title.copy(), *Picture(series, frame).lines(each, height - 1)] for title, series in shown]
    for chart in charts:
        for line in chart:
            line.truncate(each, overflow="ellipsis", pad=True)
    return [Text.assemble(*lines) for lines in zip_longest(*charts, fillvalue=Text(" " * each))]


def _conclude(name: str, source: Source) -> Text:
    # Imported here, to keep the statistics out of the first paint.
    from holdlight_sidecar.sweeps.analysis import analyse
    from holdlight_sidecar.sweeps.conclusion import conclusion, inventory_of, name_outcome
    from holdlight_sidecar.sweeps.logged import open_sweep

    analysis = analyse(open_sweep(source, name).sweep)
    outcome = name_outcome(analysis, lambda: inventory_of(analysis))
    answers = [f"{lead} {text}" if lead.endswith(":") else lead for lead, text in conclusion(analysis)]
    absent = [f"{each.name} failed." for each in analysis.aligned.missing if each.state == "failed"]
    return Text.assemble(look.line(f"{outcome.title}.", "bold"), " ", look.line(" ".join(answers + absent)))


def _worn(each: Wear) -> Text:
    name = PurePath(each.source).name if each.source else ", ".join(each.names)
    ledger = each.ledger
    said = counted(ledger.selections, "selection")
    if ledger.selections:
        said += f", optimism {ledger.optimism:.3f}{': replace it' if ledger.replace else ''}"
    return look.joined(
        Text.assemble(
            ("wear of ", look.MUTED), look.line(name, look.INK), (f" ({each.cases:,} cases)", look.MUTED)
        ),
        Text(said, look.DOUBT if ledger.selections else look.INK),
        f"{counted(each.reads, 'read')} by {counted(len(each.run_ids), 'run')}",
    )
