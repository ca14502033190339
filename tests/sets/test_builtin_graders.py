import pytest

from holdlight_sidecar.sets.case import Case
from holdlight_sidecar.sets.graders.worker import Worker
from holdlight_sidecar.sets.load import load_frozen


def score(worker, answer, completion, **extra):
    [(_, (value, _))] = worker.grade([(Case("id", "prompt", answer, extra=extra), completion)])
    return value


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
    assert score(Worker("numeric"), answer, completion) == expected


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
    worker = Worker("choice")
    scores = [score(worker, answer, completion, choices=["red", "blue", "green"]) for answer in "ABCI"]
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
    assert score(Worker(spec), answer, completion) == expected


def test_numeric_accepts_every_gsm8k_solution(shared_data):
    worker = Worker("numeric")
    for case in load_frozen(str(shared_data / "frozen/gsm8k_test.jsonl")).cases:
        assert score(worker, case.answer, case.answer) == 1
        assert score(worker, case.answer, case.answer + "1") == 0


@pytest.mark.slow
def test_math(shared_data):
    worker = Worker("math")
    assert score(worker, r"\frac{\sqrt{2}}{2}", r"So it is $\frac{1}{\sqrt 2}$.") == 1
    assert score(worker, "x^2+2x+1", "<answer>$(x+1)^2$</answer>") == 1
    assert score(worker, "x^2+2x+1", r"\boxed{(x-1)^2}") == 0
    assert score(worker, "3", "I do not know") == 0
    for case in load_frozen(str(shared_data / "frozen/math500_verl.parquet")).cases[::5]:
        assert score(worker, case.answer, case.extra["extra_info"]["solution"]) == 1
