"""Options of the whole suite."""

import gc
from collections import defaultdict

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--each-value-once",
        action="store_true",
        help="run each test with each value of each parameter, but not in every combination",
    )


@pytest.hookimpl(trylast=True)  # after -k and -m, so that the cases come from what they leave
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--each-value-once"):
        return
    by_test = defaultdict(list)
    for item in items:
        by_test[item.nodeid.partition("[")[0]].append(item)
    kept = {item for cases in by_test.values() for item in covering(cases)}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def covering(cases):
    """Yields a few of one test's cases, which between them have every value of every parameter."""
    if not hasattr(cases[0], "callspec"):
        yield from cases
        return
    # Values need not be hashable, and the cases that share one hold the same object.
    unseen = {case: {(k, id(v)) for k, v in case.callspec.params.items()} for case in cases}
    while unseen[best := max(unseen, key=lambda case: len(unseen[case]))]:
        yield best
        unseen = {case: values - unseen[best] for case, values in unseen.items()}


def pytest_collection_finish():
    """The libraries and the tests live to the end, so the collector may pass over them."""
    gc.freeze()
