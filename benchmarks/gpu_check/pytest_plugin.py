"""Shows a test's failure when it happens, where pytest would wait for the end, and deals tests out among jobs."""

import pytest

from benchmarks.gpu_check.record import report_failure


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--part", default="1/1", help="I/N runs the I-th of every N selected tests")


@pytest.hookimpl(trylast=True)  # after -k has selected
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    part, num_parts = map(int, config.getoption("--part").split("/"))

    def group(item: pytest.Item) -> str:
        """Tests that share a run stay together."""
        mark = item.get_closest_marker("xdist_group")
        return mark.args[0] if mark else item.nodeid

    ours = list(dict.fromkeys(map(group, items)))[part - 1 :: num_parts]
    items[:] = [item for item in items if group(item) in ours]


def pytest_runtest_logreport(report: pytest.TestReport | pytest.CollectReport) -> None:
    if report.failed:
        report_failure(f"{report.nodeid}\n{report.longreprtext}")


def pytest_collectreport(report: pytest.CollectReport) -> None:
    pytest_runtest_logreport(report)
