"""The manual's links lead somewhere, its reference is current, and its commands parse."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from holdlight_sidecar.cli.main import command_parser, main
from holdlight_sidecar.cli.settings import settings_by_topic
from holdlight_sidecar.settings import Settings

ROOT = Path(__file__).parents[1]
DOCS = sorted(ROOT.glob("docs/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *DOCS, *sorted(ROOT.glob("examples/**/*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """The ids that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


def test_every_link_leads_to_a_file_and_a_heading():
    assert [f"{page.name}: {link}" for page in PAGES for link in broken_links(page)] == []


def test_a_missing_file_or_heading_is_a_broken_link(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `b`, c\n[1](#a-b-c) [2](page.md#d) [3](gone.md)\n```\n# d\n```\n")
    assert list(broken_links(page)) == ["page.md#d", "gone.md"]


def test_every_page_that_the_code_names_exists():
    folders = ("client", "sidecar", "trainer_ref", "proto", "monitoring", "examples", "benchmarks")
    kinds = (".py", ".proto", ".sql", ".yml", ".json", ".txt")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*") if file.suffix in kinds]
    named = {name for file in files for name in re.findall(r"\bdocs/[\w-]+\.md", file.read_text())}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in DOCS if f"(docs/{page.name})" not in readme] == []


def test_the_generated_pages_are_current():
    for name, text in runpy.run_path(str(ROOT / "docs" / "generate.py"))["pages"]().items():
        assert (ROOT / "docs" / name).read_text() == text, "run `make docs`"


def test_every_command_in_the_manual_parses():
    text = "\n".join(page.read_text() for page in [ROOT / "README.md", *DOCS]).replace("\\\n", "")
    blocks = "\n".join(re.findall(r"```(?:sh|bash|console)\n(.*?)```", text, re.DOTALL))
    lines = re.findall(r"^(?:\$ )?holdlight (.*?)(?: &)?$", blocks, re.MULTILINE)
    assert len(lines) > 50
    for line in lines:
        name, *words = shlex.split(re.sub(r"\s+# .*", "", line))
        command_parser(name).parse_args([word for word in words if word != "..."])


def test_serve_lists_each_setting_once_under_a_topic_and_check_refers_to_them(capsys):
    topics = settings_by_topic()
    assert "Other settings" not in topics
    assert sorted(name for names in topics.values() for name in names) == sorted(Settings.model_fields)
    helps = {}
    for command in ("serve", "check"):
        with pytest.raises(SystemExit, match="0"):
            main([command, "--help"])
        helps[command] = capsys.readouterr().out
    assert all(f"\n{topic}:\n" in helps["serve"] for topic in topics)
    assert "--ray-workers" in helps["serve"]
    assert "--ray-workers" not in helps["check"]
