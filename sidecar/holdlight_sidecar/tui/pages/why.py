"""The Why page: what changed in a run's rollouts, what it cost, and the parts of the reward."""

from functools import partial

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Horizontal

from holdlight_sidecar.causes.findings import Finding, Why
from holdlight_sidecar.source import Source
from holdlight_sidecar.tui import look
from holdlight_sidecar.tui.chart import Chart, reward_parts_chart
from holdlight_sidecar.tui.page import Label, Page, Pane
from holdlight_sidecar.tui.session import Question, Session
from holdlight_sidecar.tui.table import Column, Table
from holdlight_sidecar.views.prompts import question
from holdlight_sidecar.views.timeline import PartCurves, reward_parts

# The analysis reads a sample of the whole run, so it is not repeated for each new step.
REFRESH_SECONDS = 60


class WhyPage(Page):
    """It is always about the whole run so far, even when the other pages have stepped back."""

    NAME = "Why"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.table = Table[Finding](lambda finding: (finding.kind, finding.name), "findings")
        self._opening, self._evidence, self._chart = Label("opening"), Pane("evidence"), Chart("parts")
        self._why, self._parts = Question[Why](session), Question[PartCurves](session)
        self._found: Why | None = None
        self._drawn: PartCurves | None = None
        self._analysed_step: tuple[str, int] = ("", 0)

    def compose(self) -> ComposeResult:
        yield from (self._opening, self.table, Horizontal(self._evidence, self._chart, classes="panes"))

    def on_mount(self) -> None:
        self.set_interval(REFRESH_SECONDS, self._catch_up)

    def take_focus(self) -> None:
        self._catch_up()
        self.table.focus()

    def redraw(self) -> None:
        run, history = self.session.run, self.session.history
        self._found, parts = None, None
        if run and history:
            version = self._analysed_step, run.state, len(history.resumes)
            parts = self._parts.answer(run.id, version, lambda source: reward_parts(source, history))
            self._found = self._why.answer(run.id, version, partial(_analyse, run.id))
        found, chosen = self._found, self.table.current
        findings = found.findings if found else ()
        self._opening.say(self._opening_lines())
        self.table.fill(_COLUMNS, findings, "", chosen and (chosen.kind, chosen.name))
        self.table.styles.height = len(findings) + 1 if findings else 0
        self.on_table_moved()
        self._chart.display = bool(parts)
        if parts and parts is not self._drawn:
            self._drawn = parts
            self._chart.paint(partial(reward_parts_chart, parts))

    def on_table_moved(self) -> None:
        finding, found = self.table.current, self._found
        paragraphs = _evidence(finding) if finding else []
        paragraphs += [look.block(note, look.MUTED) for note in (found.notes if found else ())]
        self._evidence.say("evidence" if finding else "", Text("\n\n").join(paragraphs))

    def on_table_picked(self) -> None:
        self._evidence.focus()

    def back(self) -> bool:
        if reading := self._evidence.has_focus:
            self.table.focus()
        return reading

    def _catch_up(self) -> None:
        if self.display and (run := self.session.run):
            self._analysed_step = run.id, run.step
            self.session.changed()

    def _opening_lines(self) -> Text:
        run, found = self.session.run, self._found
        lines = [look.warning(each.text) for each in (run.warnings.values() if run else ())]
        lines.append(look.block(found.summary if found else "Reading the rollouts…", look.MUTED))
        if found and found.go_back:
            lines.append(look.block(found.go_back.text, "bold"))
        return Text("\n").join(lines)


def _analyse(run_id: str, source: Source) -> Why:
    # Imported here, to keep the statistics out of the first paint.
    from holdlight_sidecar.views.why import why

    return why(source, run_id, source.checkpoints())


def _evidence(finding: Finding) -> list[Text]:
    said = [each.text for each in (finding.payment, *finding.costs) if each]
    paragraphs = [Text.assemble(look.block(finding.text, "bold"), " ", look.block(" ".join(said)))]
    for example in finding.examples:
        title = f"{example.when}, step {example.step:,}, reward {look.number(example.reward)}"
        paragraphs.append(
            Text("\n").join(
                [
                    Text(title, look.SCORE),
                    look.line(question(example.prompt), look.MUTED),
                    look.block(example.completion or "(an empty completion)"),
                ]
            )
        )
    return paragraphs


_COLUMNS: list[Column[Finding]] = [
    Column("", 5, lambda finding, _: Text("cause" if finding.cause else "", f"bold {look.BAD}")),
    Column("since", 6, lambda finding, _: f"{finding.since_step:,}", right=True),
    Column(
        "course", 12, lambda row, width: look.level_bars([level for _, level in row.curve], width), most=32
    ),
    Column("finding", 30, lambda finding, _: finding.text, most=400),
]
