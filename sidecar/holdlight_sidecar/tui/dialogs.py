"""Help, and questions that take one line of text."""

import asyncio
from typing import ClassVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widgets import Input, Static

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.runs.state import RunState
from holdlight_sidecar.tui import look
from holdlight_sidecar.tui.page import Pane
from holdlight_sidecar.tui.session import Session

_KEYS = {
    "1 to 7": "runs, one run, cases, rollouts, events, sweeps, why",
    "↑ ↓  j k  g G": "move; first and last row",
    "enter  esc": "open, or read the text in full; go back",
    "← →  h l": "the read before or after, as things stood then",
    "[ ]": "the change of state before or after",
    "home  end  t": "the first read; the latest; the one at a step",
    "n p": "the next or previous run",
    "/  f  s": "search; filter cases or events; next set, or sort runs",
    "d": "a verdict's details: slices, leaks, history",
    "tab": "the next pane",
    "a": "acknowledge a hold, with a note",
    "q": "quit; the sidecar and the run go on",
}
_STATES = {
    "clear": "not below the reference by as much as the tolerance",
    "unresolved": "the frozen set cannot tell, or the read failed",
    "hold": "fallen below the best level that the run has sustained",
}
_WORDS = [
    ("stop", look.BAD, "advice beside a hold: the run is not coming back"),
    ("lag", look.MUTED, "steps trained since the last one that has a score"),
    ("usual", look.MUTED, "a case's mean over the reads of the reference"),
]


class Help(ModalScreen[None]):
    """The keys, and the meaning of the words on screen."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,question_mark,q,enter", "dismiss", "close")]

    def compose(self) -> ComposeResult:
        lines = [Text.assemble((f"{keys:<16}", f"bold {look.SCORE}"), does) for keys, does in _KEYS.items()]
        lines.append(Text())
        for state in look.SYMBOLS:
            lines.append(Text.assemble(look.state(state), " " * (14 - len(state)), _STATES[state]))
        lines += (Text.assemble((f"{word:<16}", colour), meaning) for word, colour, meaning in _WORDS)
        pane = Pane("help")
        pane.add_class("dialog")
        pane.say("Help", Text("\n").join(lines))
        yield pane


class Ask(ModalScreen[str | None]):
    """Gives the line typed, or None on escape."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss(None)", "cancel")]

    def __init__(self, title: str, explanation: Text, placeholder: str, value: str = "") -> None:
        super().__init__()
        self._heading, self._explanation = look.line(title), explanation
        self._input = Input(value, placeholder, compact=True, select_on_focus=False)
        self._input.cursor_blink = False

    def compose(self) -> ComposeResult:
        dialog = Vertical(Static(self._explanation), self._input, classes="dialog")
        dialog.border_title, dialog.border_subtitle = self._heading, "enter confirms · esc cancels"
        yield dialog

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self.dismiss(event.value.strip())


async def go_to_step(app: App[None], session: Session) -> None:
    explanation = Text("Shows the nearest read.")
    while typed := await app.push_screen_wait(Ask("Go to a step", explanation, "step")):
        if (digits := typed.replace(",", "")).isdecimal() and len(digits) < 20:
            session.go_to_step(int(digits))
            return
        explanation = look.line(f"{typed} is not a step; give a whole number.", look.BAD)


async def acknowledge(app: App[None], session: Session, run: RunState) -> None:
    """A refusal brings the dialog back, so that the note is not lost."""
    effect = "This lifts the hold, and the reference starts again from the present level. It is logged."
    explanation = Text.assemble(look.block(run.standing.summary, look.MUTED), "\n\n", effect)
    title, note = f"Acknowledge the hold on {run.label}", ""
    while (typed := await app.push_screen_wait(Ask(title, explanation, "a note: why?", note))) is not None:
        try:
            await asyncio.to_thread(session.link.acknowledge, run.id, typed)
            return
        except InputError as error:
            explanation, note = look.block(f"Not acknowledged: {error}", look.BAD), typed
