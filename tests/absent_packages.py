"""A pytest plugin that skips the tests which need an optional package that is absent.

A GPU machine with no network lacks some. `make` installs them all, so this skips nothing there.
"""

import sys

import pytest

from bench.gpu_check import FOR_SOME_TESTS, absent


def skip_for_an_absent_package(report, call):
    error = call.excinfo.value if call and call.excinfo else None
    while error and not isinstance(error, ModuleNotFoundError):
        error = error.__cause__ or error.__context__
    if error and str(error.name).partition(".")[0] in absent(FOR_SOME_TESTS):
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, f"Skipped: {error.name} is not installed")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    if skip_for_an_absent_package(report, getattr(report, "call", None)).skipped:
        # pytest leaves a half-imported module behind, and one that imports from it would fail with another error.
        sys.modules.pop(report.nodeid.removesuffix(".py").replace("/", "."), None)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    return skip_for_an_absent_package((yield), call)
