import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from holdlight_sidecar.cli.main import main
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.sets import load as load_module
from holdlight_sidecar.sets.grading import suggest_grader
from holdlight_sidecar.sets.load import load_frozen
from holdlight_sidecar.sets.options import FrozenOptions

ANSWERS = ["007", "1,000", "NA", "3/4", "2024-01-02", "1.50"]
ROWS = [{"question": f'Say "{answer}";\nplease, é', "answer": answer, "level": "2"} for answer in ANSWERS]


@pytest.fixture
def load(tmp_path):
    def load(rows, **options):
        path = tmp_path / "set.jsonl"
        path.write_text("\n".join(map(json.dumps, rows)))
        return load_frozen(str(path), FrozenOptions(**options))

    return load


def test_every_format_gives_the_same_set(load, tmp_path):
    expected = load(ROWS)
    assert [case.answer for case in expected.cases] == ANSWERS
    for name, delimiter in [("a.csv", ","), ("b.csv", ";"), ("c.tsv", "\t")]:
        with (tmp_path / name).open("w", encoding="utf-8-sig", newline="\r\n") as file:
            rows = [
                ["Held out"],
                [],
                ["Question", "ANSWER", "Level"],
                *map(dict.values, ROWS[::-1]),
                ["", ""],
            ]
            csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows(rows)
    (tmp_path / "d.json").write_text(json.dumps({"data": ROWS}).replace('"1.50"', "1.50").replace('"2"', "2"))
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "e.parquet")
    for path in tmp_path.iterdir():
        assert load_frozen(str(path)).fingerprint == expected.fingerprint, path


@pytest.mark.parametrize("change", [{"question": "?"}, {"answer": "7"}, {"level": "3"}, {"slice": "hard"}])
def test_any_change_of_content_changes_the_fingerprint(load, change):
    assert load([ROWS[0] | change, *ROWS[1:]]).fingerprint != load(ROWS).fingerprint


def test_ids_and_subsets_are_stable(load):
    three, two = ({case.id for case in load(rows, limit=n).cases} for rows, n in [(ROWS, 3), (ROWS[::-1], 2)])
    assert len(two) == 2
    assert two < three


def test_duplicates_count_once(load):
    frozen = load([ROWS[0] | {"id": 1}, ROWS[0] | {"id": 2}, ROWS[0] | {"id": 3, "answer": "8"}])
    assert (len(frozen.cases), frozen.duplicates) == (2, 1)
    assert "more than one answer" in frozen.notes[0]


@pytest.mark.parametrize(
    ("rows", "message", "cure"),
    [
        (
            [{"question": "a", "prompt": "b", "answer": "c"}],
            "'question' or 'prompt'",
            {"prompt_column": "Prompt"},
        ),
        ([{"question": "a", "answer": "b", "label": "c"}], "'answer' or 'label'", {"answer_column": "label"}),
        ([{"q": "a", "answer": "b"}], "no prompt column among 'q'", {"prompt_column": "q"}),
        ([{"question": "a", "x": {"y": 1}}], "no answer column", {"answer_column": "x.y"}),
        ([ROWS[0], {"question": "a"}], "line 2: the answer is blank", {"answer_column": "none"}),
        (
            [ROWS[0] | {"id": 1}, ROWS[1] | {"id": 1}],
            "line 2: .* line 1 has the same id",
            {"id_column": "none"},
        ),
        (
            [ROWS[0] | {"passage": "Once"}],
            "may belong in the prompt",
            {"prompt_template": "{passage} {question}"},
        ),
        (
            [{"question": "a", "choices": ["x", "y"], "answer": 1}],
            "from-0 or from-1",
            {"choice_answers": "from-0"},
        ),
    ],
)
def test_what_is_unclear_is_refused_and_a_flag_settles_it(load, rows, message, cure):
    with pytest.raises(InputError, match=message):
        load(rows)
    assert len(load(rows, **cure).cases) == len(rows)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": " "}, "prompt is blank"),
        ({"question": "\ud800"}, "surrogate"),
        ({"question": [{"role": "user", "content": [{"type": "image"}]}]}, "text messages only"),
        ({"level": json.loads("[" * 40 + "]" * 40)}, "nested past"),
    ],
)
def test_a_bad_row_is_named(load, row, message):
    with pytest.raises(InputError, match=f"set.jsonl, line 2: .*{message}"):
        load([ROWS[0], ROWS[1] | row])


def test_the_row_limit(load, monkeypatch):
    monkeypatch.setattr(load_module, "MAX_ROWS", 5)
    with pytest.raises(InputError, match="limit of 5 rows"):
        load(ROWS)


def test_a_final_assistant_turn_is_the_answer_and_not_the_prompt(load):
    question = {"role": "user", "content": "2 + 2?"}
    [case] = load([{"messages": [question, {"role": "assistant", "content": "4"}]}]).cases
    assert (case.prompt, case.answer) == ([question], "4")


@pytest.mark.parametrize(
    "layout",
    [
        lambda n: {"choices": ["red", "blue"], "answer": n},
        lambda n: {"choices": ["red", "blue"], "answer": n + 1},
        lambda n: {"options": '["A. red", "B. blue"]', "answer": "ab"[n]},
        lambda n: {"choices": ["red", "blue"], "answer": ["red", "blue"][n]},
        lambda n: {"choices": {"text": ["red", "blue"], "label": ["1", "2"]}, "answerKey": "12"[n]},
        lambda n: {"A": "red", "B": "blue", "answer": "AB"[n]},
    ],
)
def test_multiple_choice(load, layout):
    cases = load([{"question": thing} | layout(n) for n, thing in enumerate(["Blood?", "Sky?"])]).cases
    assert [case.answer for case in cases] == ["A", "B"]
    assert cases[1].prompt.startswith("Sky?\n\nA. red\nB. blue\n")
    assert suggest_grader(cases) == "choice"


def test_operands_named_a_and_b_are_not_options(load):
    [case] = load([{"question": "1 + 0?", "a": 1, "b": 0, "answer": 1}]).cases
    assert (case.prompt, case.answer, case.extra["a"]) == ("1 + 0?", "1", 1)


@pytest.mark.slow
def test_a_dataset_folder_is_read_through_datasets(load, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    folder = tmp_path / "dataset"
    folder.mkdir()
    pq.write_table(pa.Table.from_pylist(ROWS[:2]), folder / "train.parquet")
    pq.write_table(pa.Table.from_pylist(ROWS), folder / "test.parquet")
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    for source in (folder, tmp_path / "saved"):
        assert load_frozen(str(source)).fingerprint == load(ROWS).fingerprint
    assert len(load_frozen(str(folder), FrozenOptions(split="train")).cases) == 2
    with pytest.raises(InputError, match="train or test"):
        load_frozen(str(folder), FrozenOptions(split="dev"))


@pytest.mark.parametrize(
    ("name", "cases", "grader", "fingerprint"),
    [
        ("gsm8k_test.jsonl", 1319, "numeric", "831c017d"),
        ("math500_verl.parquet", 500, "math", "96ee8d3e"),
        ("pi1_r128_verl.parquet", 1, "numeric", "553fcee7"),
        ("inspect_theory_of_mind.jsonl", 100, None, "6b746568"),
    ],
)
def test_published_sets(shared_data, capsys, name, cases, grader, fingerprint):
    assert main(["frozen", str(shared_data / "frozen" / name), "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert (shown["cases"], shown["grader"], shown["unscorable"]) == (cases, grader, {})
    assert shown["fingerprint"].startswith(fingerprint), "stored reads of this file would be sampled again"


def test_the_command_refuses_in_one_line(shared_data, capsys):
    pointer = str(shared_data / "frozen/bad_lfs_pointer.jsonl")
    for words, message in [
        ([pointer], "git lfs pull"),
        ([pointer, "--limit", "0"], "--limit"),
        (["no/x.csv"], "path"),
    ]:
        assert main(["frozen", *words]) == 2
        assert message in capsys.readouterr().err


def test_the_command_shows_control_codes_as_text(load, tmp_path, capsys):
    load([{"question": "[red]\x1b[2J", "answer": "1"}])
    main(["frozen", str(tmp_path / "set.jsonl")])
    assert "[red]\\x1b[2J" in capsys.readouterr().out


SUMS = [(14, 5, "buns"), (12, 3, "figs"), (20, 4, "pens")]
LEFT_OUT = {
    "Body": lambda a, b, it: {
        "Body": f"A tray held {a} {it}. {b} were sold.",
        "question": "How many are left?",
    },
    "z_setup": lambda a, b, it: {
        "question": f"How many {it} are left?",
        "answer": a - b,
        "z_setup": f"A tray held {a} {it}, and then {b} were sold.",
    },
    "context": lambda a, b, it: {"question": f"{a} - {b}?", "context": [f"One on {it}.", "Another."]},
    "docs": lambda a, b, it: {
        "question": f"Who sold the {it}?",
        "docs": [{"title": "Shop", "text": f"On day {a} all of the {it} were sold by Ann."}],
        "answer": "Ann",
    },
    "code": lambda a, b, it: {
        "question": "What does f(2) return?",
        "code": f"def f(x): return x + {a} - {b}",
    },
    "材料": lambda a, b, it: {"question": "还剩多少个?", "材料": f"小明去市场买了{a}个苹果 路上丢了{b}个。"},
    "opts": lambda a, b, it: {"question": f"{a} - {b}?", "opts": f"a ) {a - b} , b ) {a}", "answer": "a"},
    "transcript": lambda a, b, it: {
        "answer": "no",
        "question": f"Does the dialogue name {b} people?",
        "transcript": f"A: Have you bought the {it} that we spoke of? B: Not yet, I will go later.",
    },
}
NOT_ASKED = {
    "solution": lambda a, b, it: f"We take {b} {it} from {a}, and what is left is the result.",
    "worked": lambda a, b, it: f"We take {b} {it} from {a}, so {a} - {b} = {a - b}.",
    "original_question": lambda a, b, it: f"Tom has {b} {it} and buys {a}. How many has he now?",
    "formatted": lambda a, b, it: f"Solve this with care. Of {a} {it}, {b} are sold. How many are left?",
    "question_de": lambda a, b, it: f"Von {a} Dingen werden {b} verkauft. Wie viele bleiben übrig?",
    "description": lambda a, b, it: f"A simple subtraction of {it} for young children",
    "variants": lambda a, b, it: [str(a - b), f"{a - b} {it}"],
    "licence": lambda a, b, it: "Free for any use, so long as the authors are named",
    "subject": lambda a, b, it: it,
    "skills": lambda a, b, it: ["subtraction", it],
}


@pytest.mark.parametrize("name", LEFT_OUT)
def test_a_part_of_the_question_is_never_dropped_in_silence(load, name):
    rows = [(row := LEFT_OUT[name](*one)) | {"answer": row.get("answer", one[0] - one[1])} for one in SUMS]
    with pytest.raises(InputError, match=f"'{name}' may belong in the prompt"):
        load(rows)
    assert len(load(rows, prompt_template=f"{{{name}}} {{question}}").cases) == 3


@pytest.mark.parametrize("name", NOT_ASKED)
def test_other_text_beside_a_whole_question_is_no_obstacle(load, name):
    rows = [
        {
            name: NOT_ASKED[name](a, b, it),
            "question": f"Of {a} {it}, {b} are sold. How many are left?",
            "answer": a - b,
        }
        for a, b, it in SUMS
    ]
    assert load(rows).fingerprint == load(rows, prompt_column="question").fingerprint


@pytest.mark.parametrize(
    ("options", "flag"),
    [({"endings": ["red", "blue"]}, "endings"), ({"sol1": "red", "sol2": "blue"}, "sol1,sol2")],
)
def test_options_under_another_name_are_noticed(load, options, flag):
    rows = [{"question": thing, **options, "label": n} for n, thing in enumerate(["Blood?", "Sky?"])]
    with pytest.raises(InputError, match=f"may hold the options.*--choices-column '{flag}'"):
        load(rows)
    assert [case.answer for case in load(rows, choices_column=flag).cases] == ["A", "B"]


def test_wrong_answers_become_options_in_a_repeatable_order(load):
    rows = [
        {"Question": f"{n} + 1?", "Correct Answer": n + 1}
        | {f"Incorrect Answer {k}": n - k for k in (1, 2, 3)}
        for n in range(40)
    ]
    frozen = load(rows)
    for n, case in enumerate(frozen.cases):
        assert f"\n{case.answer}. {n + 1}\n" in case.prompt
    assert {case.answer for case in frozen.cases} == set("ABCD")
    assert load(rows[::-1]).fingerprint == frozen.fingerprint
    assert load(rows, choices_column="none").cases[0].answer == "1"


def test_a_nested_stem_and_choices(load):
    choices = [{"label": "A", "text": "red"}, {"label": "B", "text": "blue"}]
    frozen = load([{"question": {"stem": "Sky?", "choices": choices}, "answerKey": "B"}])
    assert frozen.cases[0].prompt.startswith("Sky?\n\nA. red\nB. blue\n")
    assert not frozen.notes


@pytest.mark.parametrize(
    ("name", "text", "prompt", "answers"),
    [
        (
            "a.csv",
            '"Sky,\nby day?",red,blue,B\nWhich is it?,input,output,A\n',
            "Sky,\nby day?\n\nA. red",
            "BA",
        ),
        (
            "a.tsv",
            "Un, deux, trois, et puis ?\t4\nEt avant, alors ?\t2\n",
            "Un, deux, trois, et puis ?",
            "42",
        ),
        ("a.csv", "Was ist 7,5 durch 3?;2,5\nUnd 3 mal 400?;1.200\n", "Was ist 7,5", ["2,5", "1200"]),
    ],
)
def test_a_file_with_no_header_keeps_its_first_row(tmp_path, name, text, prompt, answers):
    (tmp_path / name).write_text(text)
    cases = load_frozen(str(tmp_path / name)).cases
    assert cases[0].prompt.startswith(prompt)
    assert [case.answer for case in cases] == list(answers)


def test_another_layout_with_no_header_is_refused_with_the_cause(tmp_path):
    (tmp_path / "a.csv").write_text("What is 1 and 1?,easy,2\n")
    with pytest.raises(InputError, match="has no header"):
        load_frozen(str(tmp_path / "a.csv"))
    options = FrozenOptions(prompt_column="column 1", answer_column="column 3")
    assert load_frozen(str(tmp_path / "a.csv"), options).cases[0].answer == "2"


def test_tools_and_tool_calls_in_arrow_json_columns(load, tmp_path):
    tool = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
    messages = [
        {"role": "user", "content": "2 + 2?"},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"function": {"name": "add", "arguments": {"a": 2}}}],
        },
        {"role": "tool", "name": "add", "content": "4"},
    ]

    def json_list(values):
        return pa.ListArray.from_arrays([0, len(values)], pa.array(map(json.dumps, values), pa.json_()))

    table = pa.table({"prompt": json_list(messages), "tools": json_list([tool]), "answer": ["4"]})
    pq.write_table(table, tmp_path / "a.parquet")
    frozen = load_frozen(str(tmp_path / "a.parquet"))
    assert (frozen.cases[0].prompt, frozen.cases[0].tools) == (messages, (tool,))
    row = {"prompt": messages, "answer": "4"}
    assert load([row | {"tools": json.dumps([tool["function"]])}]).fingerprint == frozen.fingerprint
    assert "no JSON schemas" in load([row | {"tools": ["calculator"]}]).notes[0]


def test_data_sources_are_slices_and_keep_the_fingerprint(load):
    rows = [row | {"data_source": "ab"[n % 2]} for n, row in enumerate(ROWS)]
    assert [case.slice for case in load(rows).cases] == list("ababab")
    assert load(rows).fingerprint == load(rows, slice_column="none").fingerprint
    assert load(rows[::2]).cases[0].slice is None


def test_one_letter_for_nearly_every_answer_is_noted(load):
    rows = [{"question": f"{n}? A. x B. y", "answer": "A" if n else "B"} for n in range(20)]
    assert "19 of 20 answers are A" in load(rows).notes[0]


def test_the_command_names_cases_whose_own_answer_fails(load, tmp_path, capsys):
    load([{"id": "ok", "question": "a", "answer": "1"}, {"id": "bad", "question": "b", "answer": "3 or 4"}])
    main(["frozen", str(tmp_path / "set.jsonl"), "--grader", "numeric", "--json"])
    assert list(json.loads(capsys.readouterr().out)["unscorable"]) == ["bad"]
