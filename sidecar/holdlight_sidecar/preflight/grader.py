"""The grader, on completions whose grade is known: a case's own answer, another case's, and nothing."""

from collections.abc import Sequence

from holdlight_sidecar.child import ChildError
from holdlight_sidecar.preflight.finding import Finding, Status
from holdlight_sidecar.preflight.read_checks import chosen_cases
from holdlight_sidecar.reads.setup import ReadSet
from holdlight_sidecar.sets.case import Case
from holdlight_sidecar.sets.graders.accepted import accepted_answers, listed_answers
from holdlight_sidecar.sets.grading import Grade, describe_ungradable, is_built_in, ungradable
from holdlight_sidecar.settings import Settings
from holdlight_sidecar.text import listed

# These take next to no time or money, so they get more cases than the model does.
_QUICK_GRADERS = ("exact/", "numeric/", "choice/", "regex:")
QUICK_CASES = 5000
TOLERATED = 0.05


def check_grader(read_set: ReadSet, most: int, answer_format: str) -> Finding:
    settings = read_set.settings
    identity, everyone = read_set.graders.identity, read_set.cases
    most = max(most, QUICK_CASES) if identity.startswith(_QUICK_GRADERS) else most
    faults = ungradable(everyone, read_set.graders)
    unusable = f"Cases whose own answer cannot be graded, {describe_ungradable(faults)}." if faults else ""
    if len(faults) == len(everyone):
        return Finding("grader", "failed", f"{identity} can grade none of the cases.", unusable)
    gradable = [case for case in everyone if case.id not in faults]
    cases = [gradable[index] for index in chosen_cases(len(gradable), most)]
    answered = [case for case in cases if case.answer]

    def written(answer: str) -> str:
        if is_built_in(read_set.graders) and listed_answers(answer):
            answer = _final(answer)
        return answer if answer_format == "{answer}" else answer_format.replace("{answer}", _final(answer))

    right = [(case, written(case.answer)) for case in answered]
    wrong = [(case, written(answer)) for case, answer in _swapped(answered)] + [(case, "") for case in cases]
    try:
        grades = read_set.graders.grade([*right, *wrong])
    except ChildError as error:
        cure = "Check the grader, and a judge's endpoint and key."
        return Finding("grader", "failed", f"{identity} does not answer: {error}", cure)
    own, others = grades[: len(right)], grades[len(right) :]
    refused = [(item, grade) for item, grade in zip(right, own, strict=True) if not _passes(grade, settings)]
    accepted = [item for item, grade in zip(wrong, others, strict=True) if _passes(grade, settings)]
    # An unscorable wrong answer would be left out, and so raise the score.
    unscored = [item for item, grade in zip(wrong, others, strict=True) if grade.score is None]

    partial = len(cases) < len(gradable)
    summary = (
        f"{identity} passes {len(right) - len(refused):,} of {len(right):,} of the set's own answers and"
    )
    summary = summary if right else f"The set has no answers to try. {identity} passes"
    summary += f" {len(accepted):,} of {len(wrong):,} wrong or empty ones"
    summary += f" (an estimate from {len(cases):,} of {len(everyone):,} cases)." if partial else "."
    cures, shown = [unusable] if faults else [], {}
    if refused:
        (_, completion), grade = refused[0]
        shown["not passed"] = completion
        why = grade.fault or f"it gave {grade.score}"
        cures.append(
            f"Own answers not passed: {_ids([item for item, _ in refused])} ({why}). Mend them or change"
            " --grader; if it wants a wrapper, describe that with --answer-format."
        )
    if accepted:
        shown["wrongly passed"] = f"{accepted[0][1]!r} for {_final(accepted[0][0].answer)!r}"
        cures.append(f"Wrong answers passed: {_ids(accepted)}. Use a stricter --grader.")
    if unscored:
        cures.append(
            f"Wrong answers get no score, so they would not count against a model: {_ids(unscored)}."
            " Have the grader give them its lowest."
        )
    worst = max(
        len(refused) / max(len(right), 1),
        (len(accepted) + len(unscored)) / len(wrong),
        len(faults) / len(everyone),
    )
    figures = {
        "right": len(right),
        "right_passed": len(right) - len(refused),
        "wrong": len(wrong),
        "wrong_passed": len(accepted),
        "wrong_unscorable": len(unscored),
        "ungradable": len(faults),
    }
    status: Status = "failed" if worst > TOLERATED else "warning" if worst else "ok"
    return Finding("grader", status, summary, " ".join(cures), figures, shown, partial)


def _swapped(cases: Sequence[Case]) -> list[tuple[Case, str]]:
    """Each case with an answer from the set that is not its own."""
    answers = {_final(case.answer).casefold(): case.answer for case in cases}
    following = dict(zip(answers, [*list(answers.values())[1:], *list(answers.values())[:1]], strict=True))
    return [(case, following[_final(case.answer).casefold()]) for case in cases] if len(answers) > 1 else []


def _final(answer: str) -> str:
    return next(iter(accepted_answers(answer)), "")


def _passes(grade: Grade, settings: Settings) -> bool:
    """In the better half of the range."""
    low, high = settings.score_low, settings.score_high
    if grade.score is None or not low <= grade.score <= high:
        return False
    return grade.score < (low + high) / 2 if settings.lower_is_better else grade.score > (low + high) / 2


def _ids(items: Sequence[tuple[Case, str]]) -> str:
    return listed(dict.fromkeys(case.id for case, _ in items))
