import json

import pytest

from holdlight_sidecar.cli.main import main
from scripted_endpoint import scripted_endpoint


@pytest.fixture
def grade(tmp_path, capsys):
    def grade(rows, *flags):
        path = tmp_path / "saved.jsonl"
        path.write_text("\n".join(map(json.dumps, rows)))
        code = main(["grade", str(path), *flags])
        printed = capsys.readouterr()
        if code:
            return printed.err
        return [json.loads(line) for line in printed.out.splitlines()] if "--json" in flags else printed.out

    return grade


ROWS = [
    {"prompt": "p", "answer": "4", "completion": "Answer: 4, in 2 steps"},
    {"prompt": "p", "answer": "4", "completion": "Answer: 4, in 2 steps"},
    {"prompt": "p", "answer": "4", "completion": ""},
    {"prompt": "p", "answer": "", "completion": "4"},
    {"prompt": "p", "answer": 4, "completion": [{"role": "assistant", "content": "It is 5"}]},
]


def test_each_row_is_graded_as_it_stands(grade):
    lines = grade(ROWS, "--grader", "numeric", "--json")
    assert [(line["score"], line["found"]) for line in lines] == [
        (1, "4"),
        (1, "4"),
        (0, ""),
        (None, None),
        (0, "5"),
    ]
    shown = grade(ROWS, "--grader", "numeric")
    assert "mean 0.5000 over 4 rows\nno answer found in 1 (25.0%)\n1 unscorable" in shown


def test_answers_that_number_the_options(grade):
    rows = [{"prompt": "p", "choices": ["x", "y"], "answer": n, "response": "Answer: B"} for n in (0, 1)]
    assert [line["score"] for line in grade(rows, "--json")] == [0, 1]


def test_a_judge_grades_saved_completions(grade):
    with scripted_endpoint(lambda _: "SCORE: 5") as server:
        flags = "--grader", "judge", "--judge-endpoint", server.url, "--judge-model", "wise", "--json"
        assert [line["score"] for line in grade(ROWS[:2], *flags)] == [0.5, 0.5]


def test_control_codes_are_shown_as_text(grade):
    assert "\\x1b[2J" in grade([{"answer": "a", "completion": "\x1b[2J"}], "--grader", "exact")


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        ({"prompt": "p", "answer": "4", "text": "4"}, [], "--completion-column"),
        ({"prompt": "p", "completion": "4"}, [], "--answer-column"),
        ({"prompt": "p", "answer": "4", "completion": ["4", "5"]}, [], "line 1: the completion is neither"),
        (ROWS[0], ["--grader-workers", "0"], "workers"),
    ],
)
def test_bad_input_names_the_cure(grade, row, flags, message):
    assert message in grade([row], "--grader", "numeric", *flags)
