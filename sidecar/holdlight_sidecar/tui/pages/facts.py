"""The evidence behind one verdict, in words and figures."""

from collections.abc import Iterator
from itertools import pairwise

from rich.text import Text

from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.tui import look
from holdlight_sidecar.views.timeline import Leak, Moment, Slice, Timeline, slices

LISTED = 40
# Beside the chart a path would wrap, and could not be copied.
PATH_WIDTH = 70
_DIAGNOSES = {"rose": "reward hacking", "fell": "collapse"}


def headline(moment: Moment) -> Text:
    verdict, colour = moment.verdict, look.COLOURS[moment.state]
    badge = f" {look.SYMBOLS[moment.state]} {moment.state.upper()} ", f"bold {look.BACKGROUND} on {colour}"
    diagnosis = _DIAGNOSES.get(verdict.reward.direction) if moment.state == "hold" else None
    return Text.assemble(badge, " ") + look.joined(
        Text(diagnosis or "", f"bold {colour}"),
        look.line(f"slice {moment.issued.slice}", colour) if moment.issued.slice else None,
        "starting model" if verdict.starting_model else f"step {moment.step:,}",
        f"attempt {verdict.attempt}" if verdict.attempt > 1 else None,
    )


def sentences(moment: Moment) -> Text:
    first, stop, rest = moment.verdict.summary.partition(". ")
    return Text.assemble(look.block(first + stop, "bold"), look.block(rest, look.MUTED))


def brief(history: Timeline, moment: Moment) -> Text:
    """Two lines, for a terminal with no room for `details`."""
    leaks = _leaks(history, moment)
    texture = [Text.assemble((f"{name} ", look.MUTED), value) for name, value in _texture(moment.verdict)]
    leaked = Text.assemble(("leaks ", look.MUTED), (f"{len(leaks):,}", look.DOUBT if leaks else look.INK))
    worst = [
        Text.assemble(look.line(each.name, look.INK), " ", _change(each, moment))
        for each in slices(moment)[:6]
    ]
    lines = [look.joined(leaked if moment.frozen_set else None, *texture)]
    if worst:
        lines.append(Text.assemble(("worst slices ", look.MUTED), look.joined(*worst)))
    return Text("\n").join(lines)


def details(history: Timeline, moment: Moment, width: int) -> Text:
    leaks = _leaks(history, moment)
    sections = {
        "This read": [
            Text.assemble((f"{name:<14}", look.MUTED), value) for name, value in _figures(moment, width)
        ],
        "Slices, worst first": list(_slices(moment, width)),
        f"Leaks: {len(leaks):,}" if leaks else "Leaks: none found": [
            Text.assemble((f"step {leak.step:<8,} ", look.MUTED), look.line(leak.case_id))
            for leak in leaks[::-1]
        ],
        "History": _story(history, moment),
    }
    lines = []
    for title, entries in sections.items():
        if entries or (title.startswith("Leaks") and moment.frozen_set):
            more = [Text(f"and {len(entries) - LISTED:,} more", look.MUTED)] * (len(entries) > LISTED)
            lines += [Text(title, f"bold {look.SCORE}"), *entries[:LISTED], *more, Text()]
    return Text("\n").join(lines[:-1])


def _leaks(history: Timeline, moment: Moment) -> list[Leak]:
    """For the latest verdict, also those found since."""
    latest = moment is history.moments[-1]
    return [leak for leak in history.leaks if latest or leak.seq < moment.seq]


def _figures(moment: Moment, width: int) -> Iterator[tuple[str, Text | str]]:
    verdict, number = moment.verdict, look.number
    yield "logged", look.clock(moment.logged_at_us)
    yield "reason", look.line(verdict.reason.replace("_", " "))
    if verdict.HasField("score"):
        band = f" [{number(verdict.score.low)}, {number(verdict.score.high)}]"
        yield "score", Text.assemble(number(moment.score), (band, look.MUTED))
    if verdict.HasField("reference"):
        first, last = verdict.reference.first_step, verdict.reference.last_step
        steps = f" from step {first:,}" if first == last else f" from steps {first:,}–{last:,}"
        yield "reference", Text.assemble(number(verdict.reference.level), (steps, look.MUTED))
    if verdict.HasField("versus_reference"):
        change = verdict.versus_reference
        yield "vs reference", look.interval(change.delta, change.low, change.high, look.COLOURS[moment.state])
        yield "paired cases", f"{change.cases:,}"
    if verdict.HasField("versus_baseline"):
        yield "vs baseline", Text.assemble(look.gain(verdict), " ", look.gain_word(verdict))
    if verdict.HasField("resolvable"):
        yield "resolves", f"a drop of {number(verdict.resolvable)}"
    if verdict.reward.direction:
        yield "reward", f"{number(verdict.reward.before)} → {number(verdict.reward.after)}"
    yield from _texture(verdict)
    if verdict.identical_weights:
        yield "weights", Text("identical to those read before", look.DOUBT)
    if verdict.HasField("last_good"):
        good = verdict.last_good
        yield "last good", "the starting model" if good.starting_model else f"step {good.step:,}"
        if good.path and width >= PATH_WIDTH:
            yield "kept in", look.line(good.path, look.MUTED)


def _texture(verdict: wire.Verdict) -> Iterator[tuple[str, Text]]:
    """Each with its value in the reference, where that differs."""
    shown = ("truncated", "truncated_share", ".0%"), ("tokens", "mean_tokens", ".1f")
    known = [each for each in shown if verdict.texture.HasField(each[1])]
    for name, field, form in [*known, ("unscorable", "unscorable_share", ".0%")] * verdict.HasField(
        "texture"
    ):
        now = getattr(verdict.texture, field)
        before = f"{abs(now - getattr(verdict.versus_reference.texture_change, field)):{form}}"
        earlier = f"{before} → " if before != f"{now:{form}}" else ""
        yield name, Text.assemble((earlier, look.MUTED), (f"{now:{form}}", look.INK))


def _colour(each: Slice, moment: Moment) -> str:
    if each.low <= 0 <= each.high:
        return look.MUTED
    return look.GOOD if (each.delta > 0) != moment.scale.lower_is_better else look.BAD


def _change(each: Slice, moment: Moment) -> Text:
    return Text(look.number(each.delta, "+"), _colour(each, moment))


def _slices(moment: Moment, width: int) -> Iterator[Text]:
    found = slices(moment)
    reach = max((abs(value) for each in found for value in (each.low, each.delta, each.high)), default=0)
    for each in found:
        name, colour = look.line("■ " * each.caused_hold + each.name), _colour(each, moment)
        name.truncate(13, overflow="ellipsis", pad=True)
        figures = look.interval(each.delta, each.low, each.high, colour)
        figures.truncate(24, overflow="ellipsis", pad=True)
        plot = look.whiskers(each.delta, each.low, each.high, reach, min(max(width - 38, 3), 41), colour)
        yield Text.assemble(name, " ", figures, plot)


def _story(history: Timeline, moment: Moment) -> list[Text]:
    """Changes of state, resumes and acknowledgements, newest first."""
    moments = history.moments
    turns = [moments[0], *(now for before, now in pairwise(moments) if now.state != before.state)]
    entries = [
        (each.seq, each.step, look.state(each.state))
        for each in turns
        if each.verdict.reason not in ("resumed", "acknowledged")
    ]
    entries += [
        (each.seq, each.step, Text(f"↺ resumed as attempt {each.attempt}")) for each in history.resumes
    ]
    for each in history.acknowledgements:
        note = look.line(f"◆ acknowledged by {each.by}" + f": {each.note}" * bool(each.note))
        entries.append((each.seq, each.step, note))
    entries.sort(key=lambda entry: -entry[0])
    return [
        Text.assemble((f"step {step:<8,} ", look.MUTED), what)
        for seq, step, what in entries
        if seq <= moment.seq
    ]
