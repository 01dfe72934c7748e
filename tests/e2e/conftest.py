import os
from contextlib import ExitStack

import pytest

from tests.rig.rig import open_rig
from tests.rig.support import CHECKOUT, run

RIG = pytest.StashKey()


@pytest.fixture(scope="session")
def rig(request):
    """Boots VMs, one at a time: each `boot` or `provision` ends the one before."""
    capture = request.config.pluginmanager.getplugin("capturemanager")
    with ExitStack() as stack:
        with capture.global_and_fixture_disabled():  # So that a long build or queue is seen.
            request.config.stash[RIG] = stack.enter_context(open_rig())
        yield request.config.stash[RIG]


@pytest.fixture(scope="session")
def dist(tmp_path_factory):
    """A directory with everything that scripts/build makes."""
    directory = tmp_path_factory.mktemp("dist")
    run(CHECKOUT / "scripts/build", "--out", directory)
    return directory


@pytest.fixture(scope="session")
def pip_install(tmp_path_factory):
    """Installs a wheel or a URL into a new virtual environment, with no compiler at hand."""

    def install(source):
        environment = tmp_path_factory.mktemp("venv")
        run("/usr/bin/python3", "-m", "venv", environment)
        pip = [environment / "bin/pip", "install", "--only-binary=:all:", source]
        run(*pip, cwd=environment, env=os.environ | {"CC": "false"})
        return environment

    return install


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    rig = item.config.stash.get(RIG, None)
    if report.failed and rig and rig.node:
        report.sections.append(("The VM's logs", rig.node.logs()))
    return report
