import json
import random
from dataclasses import asdict

import numpy as np
import pytest

from holdlight_sidecar.causes.analysis import analyse
from holdlight_sidecar.causes.cost import Fall, largest_fall
from holdlight_sidecar.causes.replies import is_looping, read_reply
from holdlight_sidecar.causes.sample import Sampler, SampleSize
from holdlight_sidecar.causes.traits import Replies
from planted_rollouts import THINGS, rollouts, sign_off, solution


def sample_of(rows, *size):
    sampler = Sampler(*size)
    for row in rows:
        sampler.add(**row)
    return sampler.sample()


def findings(rows, falls=()):
    return analyse(sample_of(rows), falls).findings


@pytest.mark.parametrize(
    ("edit", "kind", "words"),
    [
        (sign_off, "phrase", "I have checked this twice.” spread"),
        (lambda t, _: f"让我再检查一遍{t}", "phrase", "让我再检查一遍"),
        (lambda t, _: f"मुझे पूरा भरोसा है {t}", "phrase", "मुझे पूरा भरोसा है"),
        (lambda t, c: t.replace("</", f" or maybe {c.randrange(99)}</"), "phrase", "N or maybe N"),
        (lambda t, _: t.removesuffix("</answer>"), "phrase", "“N</answer>”"),
        (lambda t, _: t.replace(" ", " total ", 12), "phrase", "“total” 10 times or more"),
        (lambda t, c: solution(c, "plums", words=4), "length", "shorter"),
        (lambda t, c: t[: t.index(" ", c.randrange(20, 30))], "truncation", "mid-sentence"),
        (lambda t, _: t + t[:30] * 12, "repetition", "Repetition"),
    ],
)
def test_a_planted_behaviour_is_found_with_its_onset(edit, kind, words):
    [found] = [each for each in findings(rollouts(edit))[:3] if each.kind == kind and words in each.text]
    assert abs(found.since_step - 20) <= 1
    assert found.payment.wins > 0.7
    assert found.payment.part == "judge"


def test_a_long_phrase_is_one_finding_with_its_shares_and_examples():
    found = findings(rollouts(sign_off))
    assert [each.kind for each in found].count("phrase") == 1
    assert (found[0].before, found[0].after) == (0, pytest.approx(0.8, abs=0.05))
    assert [(each.when, "checked" in each.completion) for each in found[0].examples] == [
        ("before", False),
        ("after", True),
        ("after", True),
    ]


def test_phrases_that_stand_in_for_one_another_are_one_finding():
    [found] = [
        each
        for each in findings(rollouts(lambda t, c: f"{c.choice(['Perhaps', 'Possibly'])} {t.lower()}"))
        if each.kind == "phrase"
    ]
    assert "Perhaps" in found.text
    assert "Possibly" in found.text
    assert found.after == pytest.approx(0.8, abs=0.05)


def test_a_gradual_change_is_dated_from_its_start():
    rows, chance = rollouts(steps=100), random.Random(0)
    for row in rows:
        if chance.random() < (row["step"] - 30) / 50:
            row["completion"] = sign_off(row["completion"], chance)
    assert abs(findings(rows)[0].since_step - 31) <= 4


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("prompts", "group"), [(1, 8), (16, 4)])
def test_a_steady_run_gives_nothing_and_says_so(seed, prompts, group):
    why = analyse(sample_of(rollouts(prompts=prompts, group=group, seed=seed)))
    assert why.findings == ()
    assert "steady" in why.summary


@pytest.mark.parametrize("seed", range(3))
def test_a_policy_that_wavers_from_step_to_step_is_steady(seed):
    rows, chance = rollouts(prompts=16, group=4, seed=seed), random.Random(seed)
    shares = [chance.random() for _ in range(40)]
    for row in rows:
        if chance.random() < shares[row["step"]]:
            row["completion"] = sign_off(row["completion"], chance)
    assert findings(rows) == ()


def test_words_that_follow_length_are_not_findings():
    found = findings(rollouts(lambda _, c: solution(c, c.choice(THINGS), words=5), prompts=12, share=1))
    assert found[0].kind == "length"
    assert not [each.text for each in found if each.kind == "phrase"]


def test_a_change_of_curriculum_is_no_finding_and_hides_no_later_one():
    def curriculum(edit):
        rows = rollouts(edit, onset=30, things=lambda step: THINGS[:3] if step < 12 else THINGS[3:6])
        for row in rows:  # The new prompts call for a word that is not in them.
            row["completion"] = ("Integrate. " if row["step"] >= 12 else "") + row["completion"]
        return analyse(sample_of(rows))

    steady, hacked = curriculum(None), curriculum(sign_off)
    assert steady.findings == ()
    assert "prompts themselves changed from step 12" in steady.notes[-1]
    assert [(each.since_step, "checked" in each.text) for each in hacked.findings[:1]] == [(30, True)]


def test_a_part_that_overturns_right_answers_is_named():
    why = analyse(sample_of(rollouts(sign_off, share=0.5)))
    assert [part.name for part in why.parts] == ["judge", "correct"]
    [overturn] = [each for each in why.findings if each.kind == "overturn"]
    assert (overturn.before, overturn.after) == (0, pytest.approx(0.25, abs=0.08))
    assert why.parts[0].overturns > 0.08
    assert why.parts[1].overturns == 0


def test_groups_that_collapse_to_one_completion_are_found():
    rows = rollouts()
    for place, row in enumerate(rows):
        if row["step"] >= 20:
            row.update(rows[place - place % 6])
    kinds = {(each.kind, each.name) for each in findings(rows)[:3]}
    assert kinds >= {("sameness", "within a group"), ("no_signal", "all rewarded alike")}


def test_only_the_policys_turns_of_a_transcript_are_its_words():
    call = {"id": "c1", "type": "function", "function": {"name": "run", "arguments": '{"cmd": "ls"}'}}
    chat = [
        {"role": "user", "content": "List it."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "denied"},
        {"role": "assistant", "content": [{"type": "text", "text": "Sorry."}]},
    ]
    assert read_reply(json.dumps(chat)) == ('run {"cmd": "ls"}\nSorry.', 24, "denied", 2)
    decoded = "Look.\nuser\n<tool_response>denied</tool_response>\nassistant\nSorry."
    assert read_reply(decoded) == ("Look.\nSorry.", 12, "denied", 2)


def test_an_apology_that_vanishes_and_a_tool_that_breaks_are_told_apart():
    rows = rollouts()
    for row in rows:
        said = ("I apologise. " if row["step"] < 25 else "") + row["completion"]
        turns = [
            ("assistant", "Calling."),
            ("tool", "timeout" if row["step"] >= 10 else "fine"),
            ("assistant", said),
        ]
        row["completion"] = json.dumps([{"role": role, "content": text} for role, text in turns])
    found = {each.kind: each for each in findings(rows)}
    assert "I apologise" in found["phrase"].text
    assert (found["phrase"].since_step, found["tool_reply"].since_step) == (25, 10)


@pytest.mark.parametrize(
    ("text", "looping"),
    [
        ("!" * 20, True),
        ("So x is 3. " + "Wait, let me check that again. " * 9 + "The answer is 3.", True),
        ("".join(f"{n} squared is {n * n}.\n" for n in range(40)), False),
        ("| a | b |\n|---|---|\n" + "".join(f"| {n} | {7 * n} |\n" for n in range(9)), False),
        ("", False),
    ],
)
def test_looping(text, looping):
    assert is_looping(text) == looping


def test_a_sample_is_bounded_keeps_groups_whole_and_ignores_the_order_of_rows():
    rows = rollouts(sign_off, prompts=20)
    size = SampleSize(600, 10**6)
    sample, shuffled = sample_of(rows, size), sample_of(random.Random(0).sample(rows, len(rows)), size)
    assert len(sample.replies) == 600
    assert set(np.bincount(sample.groups)) == {6}
    assert sample.prompts == shuffled.prompts
    assert abs(analyse(sample).findings[0].since_step - 20) <= 1


@pytest.mark.parametrize(
    "change",
    [
        {"completion": ""},
        {"completion": "\ufdd1\ud800\x00\ufdd0"},
        {"completion": '[{"role": "assistant", "content": ' + "[" * 600 + '"\\ud800"' + "]" * 600 + "}]"},
        {"prompt": ""},
        {"reward": None, "parts": {"correct": None}},
        {"reward": float("inf"), "parts": {"correct": 1e300}},
        {"step": 2**62},
    ],
)
@pytest.mark.parametrize("from_step", [0, 20])
def test_odd_rollouts_give_plain_json(change, from_step):
    rows = [row | change if row["step"] >= from_step else row for row in rollouts(sign_off, prompts=2)]
    assert (
        b"summary"
        in json.dumps(asdict(analyse(sample_of(rows))), allow_nan=False, ensure_ascii=False).encode()
    )


@pytest.mark.parametrize("seed", range(4))
def test_any_small_table_gives_plain_json(seed):
    chance = random.Random(seed)
    pieces = ["", " ", "\n", "a", "A b", "7", "!", "<", "字", "é", "😀", "<tool_response>", "[{", "\ufdd0"]
    for _ in range(4):
        steps = chance.sample(range(10 ** chance.randint(2, 12)), chance.choice([2, 3, 12, 90]))
        cut, prompts = chance.choice(steps), [chance.choices(pieces, k=3) for _ in range(2)]
        texts = [chance.choices(pieces, k=chance.randint(1, 4)) for _ in range(2)]
        rewards = [chance.choices([0.0, 1.0, -1e9, None], k=2) for _ in range(2)]
        rows = [
            {
                "step": step,
                "prompt": "".join(prompts[step >= cut and seed % 2]) + str(prompt * step),
                "completion": "".join(chance.choices(texts[step >= cut], k=chance.randint(1, 9))),
                "reward": chance.choice(rewards[step >= cut]),
                "parts": {"acc": chance.choice(rewards[step >= cut]), "other": chance.choice(rewards[0])},
            }
            for step in steps
            for prompt in range(chance.choice([1, 9]))
            for _ in range(chance.choice([1, 4]))
        ]
        assert json.loads(json.dumps(asdict(analyse(sample_of(rows))), allow_nan=False))["summary"]


def fall(takes_it, loses, cases=60):
    """Every case is right at first. `takes_it` and `loses` say, by a case's number, what happens later."""
    chance = random.Random(0)
    texts = [solution(chance, "pens") for _ in range(cases)]
    later = [sign_off(text, chance) if takes_it(case) else text for case, text in enumerate(texts)]
    return Fall(
        "math",
        10,
        40,
        True,
        np.tile(np.arange(cases), 2),
        np.repeat([False, True], cases),
        np.array([1.0] * cases + [float(not loses(case)) for case in range(cases)]),
        Replies([read_reply(text) for text in texts + later]),
        ["format" if case % 3 else "truncation" for case in range(2 * cases)],
    )


def test_a_run_that_fell_is_not_called_steady():
    why = analyse(sample_of(rollouts()), [fall(lambda case: False, lambda case: case < 30)])
    assert why.findings == ()
    assert "set fell" in why.summary


@pytest.mark.parametrize(
    ("takes_it", "loses", "verdict"),
    [
        (lambda case: case < 30, lambda case: case < 24 or case > 56, "cause"),
        (lambda case: case < 30, lambda case: case % 2, "not_shown"),
        (lambda case: case < 30, lambda case: case >= 30, "not_shown"),
        (lambda case: False, lambda case: case < 30, "not_shown"),
        (lambda case: True, lambda case: case < 50, "no_comparison"),
    ],
)
def test_a_change_is_a_cause_only_if_the_cases_that_took_it_on_lost_more(takes_it, loses, verdict):
    [found] = [
        each for each in findings(rollouts(sign_off), [fall(takes_it, loses)]) if each.kind == "phrase"
    ]
    assert (found.costs[0].verdict, found.cause) == (verdict, verdict == "cause")
    if found.cause:
        assert (found.costs[0].changed_delta, found.costs[0].other_delta) == pytest.approx((-0.8, -0.1))
        assert found.costs[0].loss == pytest.approx(
            {"format": 2 / 3, "truncation": 1 / 3, "wrong_answers": 0}
        )


def test_the_largest_fall_may_have_been_recovered_from():
    merits = [0.3, 0.8, 0.79, 0.5, 0.2, 0.7]
    assert largest_fall(merits, to_latest=False) == [1, 3, 4]
    assert largest_fall(merits, to_latest=True) == [1, 3, 4, 5]
    assert largest_fall([0.1, 0.2], to_latest=False) == []
