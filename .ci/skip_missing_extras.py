"""A pytest plugin that skips the tests which import a package outside the `sidecar` extra."""

import re

import pytest

# Any other missing package is a dependency that pyproject.toml forgot, and fails the test.
_MISSING = re.compile(
    r"ModuleNotFoundError: No module named '"
    r"(datasets|dspy|fastapi|gepa|openai|pandas|peft|playwright|ray|s3fs|torch|transformers|trl|uvicorn)'"
)


def _skip_if_missing(report):
    if report.failed and (missing := _MISSING.search(report.longreprtext)):
        report.outcome, report.longrepr = "skipped", (report.nodeid, 0, f"{missing[1]} is not installed")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _skip_if_missing((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _skip_if_missing((yield))
