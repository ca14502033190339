"""The evidence behind one verdict, in words and figures."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from rich.text import Text

from holdlight.v1 import trainer_pb2 as wire
from holdlight.v1.events_pb2 import SliceDifference
from holdlight_sidecar.stats import POOLED
from holdlight_sidecar.text import counted
from holdlight_sidecar.tui import look
from holdlight_sidecar.views.figures import state_with_advice
from holdlight_sidecar.views.timeline import Moment, RunVerdict, Timeline

LISTED = 40
# Beside the chart a path would wrap, and could not be copied.
PATH_WIDTH = 70


def state_line(told: RunVerdict) -> Text:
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


def sentences(told: RunVerdict) -> Text:
    verdict = told.verdict
    return Text("\n").join([look.line(verdict.headline, "bold"), look.block(verdict.summary, look.MUTED)])


def cautions(failure: str, warnings: Sequence[wire.RolloutWarning]) -> Text:
    """A line for each thing that is amiss, whatever the state."""
    lines = [look.line(f"✗ The run was cut short: {failure}", look.DOUBT)] if failure else []
    return Text("\n").join([*lines, *(look.warning(each.text) for each in warnings)])


def brief(history: Timeline, moment: Moment, seq: int) -> Text:
    """Two lines, for a terminal with no room for `details`."""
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


def details(history: Timeline, moment: Moment, told: RunVerdict, seq: int, width: int) -> Text:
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
