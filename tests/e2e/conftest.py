from contextlib import ExitStack

import pytest

from tests.rig.rig import open_rig

RIG = pytest.StashKey()


@pytest.fixture(scope="session")
def rig(request):
    """Boots VMs, one at a time: each `boot` or `provision` ends the one before."""
    capture = request.config.pluginmanager.getplugin("capturemanager")
    with ExitStack() as stack:
        with capture.global_and_fixture_disabled():  # So that a long build or queue is seen.
            request.config.stash[RIG] = stack.enter_context(open_rig())
        yield request.config.stash[RIG]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    rig = item.config.stash.get(RIG, None)
    if report.failed and rig and rig.node:
        report.sections.append(("The VM's logs", rig.node.logs()))
    return report
