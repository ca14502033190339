import json
from functools import cache
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from holdlight_sidecar.sets.case import Case
from holdlight_sidecar.sets.graders.worker import Worker
from holdlight_sidecar.sets.load import load_frozen

# Model-written and model-labelled.
MARKED = Path(__file__).with_name("marked_completions.jsonl")
worker_for = cache(Worker)


def grade(spec, answer, completion, prompt="prompt", **extra):
    [(_, outcome)] = worker_for(spec).grade([(Case("id", prompt, answer, extra=extra), completion)])
    return outcome


def score(spec, answer, completion, **extra):
    return grade(spec, answer, completion, **extra).score


@pytest.mark.parametrize("spec", ["numeric", "choice", "exact", "math"])
def test_completions_whose_mark_is_known(spec):
    rows = [row for row in map(json.loads, MARKED.read_bytes().splitlines()) if row["grader"] == spec]
    wrong = [
        row
        for row in rows
        if (score(spec, row["answer"], row["completion"], choices=row.get("choices")) or 0) != row["right"]
    ]
    assert len(rows) > 40
    assert wrong == []


@pytest.mark.parametrize(
    ("spec", "answer", "completion", "found"),
    [
        ("numeric", "5", "The answer is 1,200 pens in 3 days.", "1200"),
        ("numeric", "5", r"\boxed{4} or \boxed{5}", "4, 5"),
        ("numeric", "5", "I cannot tell.", ""),
        ("choice", "A", "Answer: (b)", "B"),
        ("choice", "A", "<think>Answer: A", ""),
        ("exact", "Oslo", "Answer: Bergen. It rains there.", "Bergen"),
        ("exact", "Oslo", "It is one of the many towns that lie along the coast.", ""),
        ("math", "2", r"Answer: 2\sqrt{3} metres", r"2\sqrt{3}"),
        ("math", "x", "I give up.", ""),
        (r"regex:is (\d)", "2", "It is 3", "3"),
    ],
)
def test_a_grade_says_what_answer_was_found(spec, answer, completion, found):
    outcome = grade(spec, answer, completion)
    assert (outcome.score, outcome.answer) == (0, found)


@pytest.mark.parametrize(
    "answer",
    [
        '{"value": "Tagus", "aliases": ["Tejo", "Tajo"]}',
        '{"text": ["Tagus", "Tejo"], "answer_start": [3, 9]}',
        "['Tagus', 'Tejo']",
        "['Tagus' 'Tejo']",
        "{'text': array(['Tagus', 'Tejo'], dtype=object), 'answer_start': array([3, 9], dtype=int32)}",
    ],
)
def test_any_of_a_list_of_answers_is_right(answer):
    assert [score("exact", answer, reply) for reply in ("Tejo", "Tagus", "3", "TagusTejo")] == [1, 1, 0, 0]


def test_a_case_whose_own_answer_fails_is_unscorable():
    assert score("choice", "E", "Answer: E", choices=["red", "blue"]) is None
    assert score("numeric", "(1,2)", "1.2") is None
    assert score("numeric", "#DIV/0!", "0") is None


def test_the_prompt_can_name_the_options_and_the_scale():
    assert grade("choice", "B", "The answer is blue.", "Sky?\n(A) red\n(B) blue\nA: Think.").score == 1
    assert grade("numeric", "2.5", "2.5 million", "How many million people?").score == 1
    assert grade("numeric", "2.5", "2.5 million", "How many people?").score == 0


PIECES = [
    *(
        "Answer:",
        "The answer is",
        "\\boxed{",
        "}",
        "{",
        "<answer>",
        "</answer>",
        "####",
        '"answer":',
        '"\\ud800"',
    ),
    *(
        "<think>",
        "</think>",
        "Q:",
        "\n",
        "\n\n",
        " ",
        "or",
        ",",
        ".",
        "$",
        "**",
        "(",
        ")",
        "=",
        "-",
        "/",
        "%",
    ),
    *("0", "7", "1.5", "A", "B", "x", "½", "٣", "\\frac", "\\text{", "million", "e"),
]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_no_reply_makes_a_sound_case_unscorable(completion):
    for spec, answer in [("numeric", "7"), ("choice", "B"), ("exact", "x"), ("math", "7"), ("math", "x, 7")]:
        outcome = grade(spec, answer, completion)
        assert outcome.score in (0, 1), outcome.fault
        outcome.answer.encode()


@pytest.mark.parametrize(
    ("answer", "completion", "expected"),
    [
        ("19", "The sum of 12 and 7 is 19.", 1),
        ("19", "19 is wrong; it is 20", 0),
        ("steps 3\n#### 1,000", "It costs $1000.00.", 1),
        ("18", "#### 18\nThat took 3 steps.", 1),
        ("18", "#### 1. Add\n#### Step 2\nWe get 18", 1),
        ("18", "#### Answer\nWe get 18", 1),
        ("1234", r"\boxed{\$1{,}234 \text{ dollars}} after 2 days", 1),
        ("3/4", r"\boxed{\dfrac{3}{4}}", 1),
        ("3/4", "0.75", 1),
        ("0,75", "3/4", 1),
        ("007", "7", 1),
        ("-3", "It falls to −3.", 1),
        ("-3", "10-3", 0),
        ("3", "It is -3", 0),
        ("2", r"\boxed{2\sqrt{3}}", 0),
        ("4", r"\boxed{3 \text{ or } 4}", 0),
        ("1000001", "1000000", 0),
        ("5", "<think>maybe 5", 0),
        ("5", "<think>4?</think><answer>2 and 3 make 5</answer> 6", 1),
        ("0", "", 0),
        ("1", "1/0 " + "9" * 5000, 0),
        (r"\sqrt{2}", "2", None),
        ("Paris", "2", None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_numeric(answer, completion, expected):
    assert score("numeric", answer, completion) == expected


@pytest.mark.parametrize(
    ("completion", "letter"),
    [
        ("B", "B"),
        (" (b).", "B"),
        ("B. blue", "B"),
        ("Blue", "B"),
        ("A is out.\n**Answer:** B", "B"),
        ("A clear sky is blue, so the answer is (B) blue.", "B"),
        ("The answer is A because of the sunset", "A"),
        (r"\boxed{\text{C}}", "C"),
        ("I think the right one is B.", "B"),
        ("I choose option C here", "C"),
        ("A is wrong, since it is not red. The correct option is B.", "B"),
        ("A dog sees no colour", None),
        ("The answer is a mystery", None),
        ("Answer: B or C", None),
        ("A. red\nB. blue\nC. green", None),
        ("", None),
    ],
)
def test_choice(completion, letter):
    scores = [
        score("choice", answer, completion, choices=["red", "blue", "green", *"123456"]) for answer in "ABCI"
    ]
    assert scores == [answer == letter for answer in "ABCI"]


@pytest.mark.parametrize(
    ("spec", "answer", "completion", "expected"),
    [
        ("exact", "New York", " new  york.\n", 1),
        ("exact", "bathtub", "Hmm. The answer is: bathtub", 1),
        ("exact", "bathtub", "Not the bathtub", 0),
        ("exact", "007", "7", 0),
        ("exact", '["NYC", "New York"]', "nyc", 1),
        ("exact", "", "", None),
        (r"regex:in the (\w+)", "hall", "in the attic, no: in the Hall", 1),
        (r"regex:in the (\w+)", "hall", "hall", 0),
        (r"regex:^\d+$", "", "12", 1),
    ],
)
def test_exact_and_regex(spec, answer, completion, expected):
    assert score(spec, answer, completion) == expected


def test_numeric_agrees_with_the_marks_of_gsm8k(shared_data):
    for line in (shared_data / "rollouts/gsm8k_model_solutions.jsonl").read_bytes().splitlines():
        row = json.loads(line)
        for marked in (value for value in row.values() if isinstance(value, dict)):
            outcome = grade("numeric", row["ground_truth"], marked["solution"], row["question"])
            assert outcome.score == marked["is_correct"], marked


def test_numeric_accepts_every_gsm8k_solution(shared_data):
    for case in load_frozen(str(shared_data / "frozen/gsm8k_test.jsonl")).cases:
        assert score("numeric", case.answer, case.answer) == 1
        assert score("numeric", case.answer, case.answer + "1") == 0


def test_math_compares_meanings():
    assert score("math", r"\frac{\sqrt{2}}{2}", r"So it is $\frac{1}{\sqrt 2}$.") == 1
    assert score("math", "x^2+2x+1", "<answer>$(x+1)^2$</answer>") == 1
    assert score("math", "x^2+2x+1", r"\boxed{(x-1)^2}") == 0
    assert score("math", r"$12 @ \$ 5$", r"\boxed{5}") is None


def test_math_accepts_every_answer_of_math500(shared_data):
    for case in load_frozen(str(shared_data / "frozen/math500_verl.parquet")).cases:
        assert score("math", case.answer, case.extra["extra_info"]["solution"]) == 1
        assert score("math", case.answer, f"It takes 3 steps.\n\nAnswer: {case.answer}") == 1
