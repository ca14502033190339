"""The lines above the page: what is being watched, and where in it the user is."""

from collections import Counter
from collections.abc import Sequence

from rich.text import Text

from holdlight_sidecar.tui import look
from holdlight_sidecar.tui.session import Session


def status(session: Session, width: int) -> Text:
    presence, sidecar = session.presence, session.overview.sidecar
    marks = {
        "live": ("● live", look.GOOD),
        "log": ("○ finished log", look.INK),
        "waiting": ("◌ waiting", look.DOUBT),
    }
    mark = ("◌ not answering", look.BAD) if session.silent else marks[presence.mode]
    about = [look.line(presence.detail, look.DOUBT if presence.mode == "waiting" else look.MUTED)]
    if sidecar.model and presence.mode != "waiting":
        about.append(look.line(f"{sidecar.engine} {sidecar.model}", look.MUTED))
    runs = session.overview.shown
    counts = Counter(run.state for run in runs if run.state == "hold" or not run.failure)
    marked = [
        ("✗", len(runs) - counts.total(), "cut short", look.DOUBT),
        *((look.SYMBOLS[state], counts[state], state, look.COLOURS[state]) for state in look.SYMBOLS),
    ]
    tally = [
        Text(f"{symbol} {count} {name}" if width >= 110 else f"{symbol} {count}", colour)
        for symbol, count, name, colour in reversed(marked)
        if count
    ]
    left = Text.assemble((" Holdlight  ", "bold"), mark, "  ", look.joined(*about))
    return _spread(left, Text("  ").join(tally), width)


def tabs(session: Session, names: Sequence[str], shown: int, of_one_run: bool, width: int) -> Text:
    left = Text()
    for index, name in enumerate(names):
        style = f"bold {look.BACKGROUND} on {look.SCORE}" if index == shown else look.MUTED
        tab = Text(f" {index + 1} {name} ", style)
        if index != shown:
            tab.apply_meta({"@click": f"app.page({index})"})
        left += tab
    run = session.run
    label = look.line(run.label, "bold") if run and of_one_run else Text()
    label.truncate(max(width - left.cell_len - 2, 1), overflow="ellipsis")
    return _spread(left, label, width)


def notice(session: Session, of_one_run: bool) -> Text:
    """Whatever makes the page something other than the present truth."""
    history, told = session.history if of_one_run else None, session.verdict if of_one_run else None
    if session.problem and session.presence.mode != "waiting":
        return look.line(f" {session.problem}")
    if not (session.cursor and history and told and session.run):
        lost = session.silent or (session.was_live and session.presence.mode != "live")
        unwatched = lost and not all(run.ended for run in session.overview.shown)
        return Text(" Out of touch with the sidecar. Runs may have moved on since this." if unwatched else "")
    where = f"verdict {session.place + 1:,} of {len(history.verdicts):,}"
    then = f" ◀ As of {look.clock(told.logged_at_us)}, {where}"
    return Text(f"{then}. Now: {session.run.state}; end returns.")


def vacancy(session: Session, wanted: str | None) -> Text:
    presence = session.presence
    if presence.mode == "waiting":
        return look.block(f"Waiting: {presence.detail}")
    if wanted:
        return look.block(f"Waiting for the run {wanted}")
    if presence.mode == "log":
        return Text("This log has no runs.")
    return look.block(
        f'No runs yet. A trainer starts one with\n\nholdlight.connect("{presence.detail}", run="NAME")'
    )


def _spread(left: Text, right: Text, width: int) -> Text:
    left.truncate(max(width - right.cell_len - 2, 1), overflow="ellipsis", pad=True)
    return Text.assemble(left, " ", right)
