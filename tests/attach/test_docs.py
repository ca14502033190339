"""Each trainer's page quotes an example that the other tests here run."""

import re

import pytest

PAGES = {"trl.md": "trl_grpo.py", "trainers.md": "torchrun_loop.py", "verl.md": "verl_overrides.txt"}


def unindented(text):
    return "\n".join(line.strip() for line in text.splitlines())


@pytest.mark.parametrize(("page", "example"), PAGES.items())
def test_a_pages_snippets_are_its_examples(examples, page, example):
    text = (examples.parent / "docs" / page).read_text()
    snippets = re.findall(r"```(?:python|text)\n(.*?)```", text, re.DOTALL)
    assert snippets
    for piece in "\n".join(snippets).split("\n\n"):
        assert unindented(piece) in unindented((examples / example).read_text())
