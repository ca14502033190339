import threading

import pytest

from holdlight_sidecar.child import ChildDied
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.sets.case import Case
from holdlight_sidecar.sets.grading import Grade, GraderPool

CASE = Case(
    "1", "Secret question", "19", extra={"Level": 3, "data_source": "sums", "extra_info": {"bonus": 2}}
)
GRADERS = """
import asyncio, os, re
from helper import RIGHT

def plain(text, gold): return RIGHT * (text == gold)
def named(answer, completion, level): return (completion == answer) * level / 3
def verl(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": (solution_str == ground_truth) * extra_info["bonus"] / 2, "source": data_source}
def trl(completions, solution, **kwargs):
    kwargs["log_metric"]("level", kwargs["Level"][0])
    return [float(text == gold) for text, gold in zip(completions, solution)]
async def trl_async(prompts, completions, answer, **kwargs): return trl(completions, answer, **kwargs)
def trl_chat(completions, **kwargs): return [len(turns[0]["content"]) for turns in completions]

def parted(completion, reasoning): return len(completion) + 10 * len(reasoning)
def verl_length(solution_str, ground_truth): return len(solution_str)
def trl_length(completions, **kwargs): return [len(completions[0])]

def moody(completion, answer, prompt):
    print(prompt)
    if completion == "raise": raise KeyError(prompt)
    if completion == "hang": re.match("(a+)+b", "a" * 64)
    if completion == "exit": os._exit(9)
    return {"none": None, "nan": float("nan"), "text": prompt}.get(completion, 1)

waiting = []
async def together(completion, answer):
    waiting.append(completion)
    while len(waiting) < 3 or completion == "hang":
        await asyncio.sleep(0.001)
    return 1
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(GRADERS)
    (tmp_path / "helper.py").write_text("RIGHT = 1")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def grade(spec, completions, case=CASE, **settings):
    with GraderPool(spec, **settings) as pool:
        return pool.grade([(case, completion) for completion in completions])


def test_grades_keep_their_order_across_workers():
    grades = grade("numeric", [f"It is {n % 20}." for n in range(200)], workers=2)
    assert grades == [Grade(float(n % 20 == 19), answer=str(n % 20)) for n in range(200)]


@pytest.mark.parametrize("spec", ["mine:plain", "mine.py:named", "mine:verl", "mine:trl", "mine:trl_async"])
def test_signatures(spec):
    assert grade(spec, ["19", "20"]) == [Grade(1), Grade(0)]


def test_reasoning_is_parted_off_except_for_a_trainers_own_function():
    text = "<think>hm</think>19!"
    scores = [grade(f"mine:{name}", [text])[0].score for name in ("parted", "verl_length", "trl_length")]
    assert scores == [23, len(text), len(text)]


def test_trl_gets_chat_completions_for_chat_prompts():
    assert grade("mine:trl_chat", ["four"], Case("1", [{"role": "user", "content": "?"}], "")) == [Grade(4)]


def test_each_fault_is_unscorable_and_costs_only_its_own_completion(capfd):
    faults = {"raise": "KeyError at mine.py:", "hang": "over 1 s", "exit": "code 9", "none": "None"}
    faults |= {"nan": "nan", "text": "not a number"}
    grades = grade("mine:moody", [text for fault in faults for text in (fault, "fine")], timeout=1)
    assert grades[1::2] == [Grade(1)] * len(faults)
    for got, expected in zip(grades[::2], faults.values(), strict=True):
        assert got.score is None
        assert expected in got.fault
    assert "Secret" not in f"{grades} {capfd.readouterr()}"


def test_async_grades_overlap_and_a_hang_is_blamed_on_its_own_completion():
    assert [one.score for one in grade("mine:together", ["a", "hang", "b"], timeout=1)] == [1, None, 1]


@pytest.mark.parametrize("spec", ["numerical", "regex:(", "absent:f", "mine:absent", "helper:RIGHT"])
def test_a_bad_spec_is_refused_at_the_start(spec):
    with pytest.raises(InputError, match="grader"):
        GraderPool(spec)


def test_an_edit_changes_the_identity_and_never_slips_into_a_running_pool(folder):
    with GraderPool("mine:moody") as before, GraderPool("mine.py:moody") as same:
        (folder / "helper.py").write_text("RIGHT = 2")
        with GraderPool("mine:moody") as after:
            assert before.identity == same.identity != after.identity
        assert "source changed" in before.grade([(CASE, "exit"), (CASE, "fine")])[1].fault


def test_closing_interrupts_grading_without_inventing_faults():
    with GraderPool("mine:moody", timeout=60) as pool:
        threading.Timer(0.05, pool.close).start()
        with pytest.raises(ChildDied):
            pool.grade([(CASE, "hang")] * 3)
