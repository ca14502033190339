import json

import pytest

from holdlight_sidecar.sets.case import Case
from holdlight_sidecar.sets.choices import Options, with_options
from holdlight_sidecar.sets.leaks import LeakIndex
from holdlight_sidecar.sets.load import load_frozen

STORY = 'Zoë’s "ducks" lay 16 eggs a day.\nHow many do they lay in a week?'


def index(*prompts):
    return LeakIndex([Case(str(n), prompt, "") for n, prompt in enumerate(prompts)])


def chat(system, user):
    return [{"role": "system", "content": system}, {"role": "user", "content": user}]


@pytest.mark.parametrize(
    "prompt",
    [
        STORY,
        STORY.upper().replace(" ", " \u00a0"),
        STORY.replace("ë", "e\u0308").replace("’", "'"),
        f"<|im_start|>user\n{STORY}<|im_end|>\ud800",
        f"Solve: {STORY} Think first.",
        json.dumps(chat("Be brief.", STORY), ensure_ascii=False),
        json.dumps(chat("Be brief.", [{"type": "text", "text": STORY}])),
    ],
    ids=range(7),
)
def test_a_leak_is_found_in_any_wrapping(prompt):
    assert index("What is 2 + 1?", STORY).find(["[{ not JSON", prompt, prompt]) == {1}


@pytest.mark.parametrize(
    ("frozen", "training", "leaks"),
    [
        ("What is 2 + 1?", "What is 12 + 1?", False),
        ("What is 2 + 1?", "What is 2 + 15?", False),
        ("What is 2 + 1?", "What is 2 - 1?", False),
        ("What is 2²?", "What is 22?", False),
        *(
            ("2 + 1", other, False)
            for other in ["12 + 1", "2 + 15", "2 + 1.5", "-2 + 1", "0.2 + 1", "2 + 1 - 4"]
        ),
        ("2 + 1", "12 + 1 and then 2 + 1.", True),
        ("2 + 1", "Q: 2 + 1 = ?", True),
        ("What is 2 + 1", "What is 2 + 1<|im_end|>", True),
        ("France", "The capital of France is", False),
        ("France", "<|im_start|>user\nFrance<|im_end|>", True),
        ("法国的首都是哪里", "问题是法国的首都是哪里请回答", True),
    ],
)
def test_a_different_number_is_a_different_case(frozen, training, leaks):
    assert bool(index(frozen).find([training])) == leaks


def test_a_shared_system_prompt_is_neither_a_leak_nor_needed_for_one():
    system = "You are a careful assistant who answers in as few words as possible."
    leaks = index(chat(system, "What is 2 + 1?"), chat(system, "What is 3 + 1?"))
    assert leaks.find([json.dumps(chat(system, "What is 4 + 1?"))]) == set()
    assert leaks.find([json.dumps(chat("Other.", "What is 3 + 1?"))]) == {1}


def test_a_shared_question_leaks_only_with_its_own_context():
    leaks = index(chat(STORY, "Summarise this."), chat("Rain fell all day.", "Summarise this."))
    assert leaks.find(["Snow fell. Summarise this.", f"{STORY} Summarise this."]) == {0}


def test_the_frozen_sets_own_instruction_is_not_needed():
    other = "Find the least prime above one hundred thousand."
    leaks = index(*(f"Solve this problem. {question} Put it in a box." for question in (STORY, other)))
    assert leaks.find([STORY, "Solve this problem. Add two and two. Put it in a box."]) == {0}


def test_options_may_be_laid_out_in_any_way():
    texts = ["whale", "shark"]
    case = Case("1", with_options("Which is a mammal?", Options(texts, [])), "A", extra={"choices": texts})
    assert LeakIndex([case]).find(["Which is a mammal? (a) shark (b) whale"]) == {0}
    assert LeakIndex([case]).find(["Which is a mammal? (a) shark (b) bat"]) == set()


def test_an_empty_index_finds_nothing():
    assert LeakIndex([]).find(["anything"]) == set()


@pytest.mark.parametrize("name", ["gsm8k_test.jsonl", "math500_verl.parquet", "inspect_theory_of_mind.jsonl"])
def test_published_sets_leak_exactly_what_was_trained_on(shared_data, name):
    cases = load_frozen(str(shared_data / "frozen" / name)).cases
    prompts = [case.prompt if isinstance(case.prompt, str) else json.dumps(case.prompt) for case in cases]
    assert LeakIndex(cases).find(prompts[::2]) == set(range(0, len(cases), 2))
