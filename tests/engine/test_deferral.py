"""Units that share their calls, steps that wait until they are needed, and the ledger's writes."""

import threading
from contextlib import closing
from dataclasses import replace

import pytest

from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.engine.actions import Probe, RunIfNeeded
from aks_node_agent.engine.converge import Engine
from aks_node_agent.engine.events import Warned
from aks_node_agent.engine.files import File
from aks_node_agent.engine.ledger import Ledger, undo
from aks_node_agent.engine.retry import ONCE
from aks_node_agent.engine.step import OnFailure, PhasePlan
from aks_node_agent.engine.units import END_OF_RUN, Unit
from aks_node_agent.host.commands import CommandResult
from aks_node_agent.host.files import Files
from aks_node_agent.host.systemd import Systemd
from tests.support.fakes.systemd import started_by
from tests.support.machine import FakeMachine

FIRST = Unit(
    "a.service", needed_by="unit:b.service", triggered_by=("file:/a",), code=ExitCode.LOCALDNS
)
SECOND = Unit("b.service", triggered_by=("file:/b",), code=ExitCode.KUBELET_START)


@pytest.fixture
def units(machine):
    return machine.install_unit("a.service"), machine.install_unit("b.service")


def starts(machine):
    return [names for argv in machine.commands if (names := started_by(argv))]


def intercept(machine, hook):
    usual = machine.programs["systemctl"]
    machine.programs["systemctl"] = lambda _, it: hook(it.argv) or usual(machine, it)


def test_a_deferred_unit_starts_with_the_one_that_needs_it(machine, units):
    assert machine.converge(FIRST, File("/b", ""), SECOND) == [
        "write /b",
        "enable and start a.service",
        "enable and start b.service",
    ]
    verbs = [argv[1] for argv in machine.commands]
    assert verbs == ["show", "enable", "show", "is-enabled"]
    assert machine.converge(FIRST, File("/b", ""), SECOND) == []


@pytest.mark.parametrize(("broken", "step"), [(0, FIRST), (1, SECOND)])
def test_each_unit_of_a_batch_fails_with_its_own_code_and_cause(machine, units, broken, step):
    units[broken].fails_with = "its own words"
    with pytest.raises(Failure, match=f"^{step.name} failed to start: its own words") as caught:
        machine.converge(FIRST, SECOND)
    assert caught.value.code == step.code
    assert (units[broken].starts, units[1 - broken].starts) == (3, 1)


@pytest.mark.parametrize("trouble", ["missing", "failing"])
def test_an_optional_unit_does_not_hold_back_the_others(machine, units, trouble):
    units[0].fails_with = "no"
    if trouble == "missing":
        machine.files.remove("/usr/lib/systemd/system/a.service")
    changes = machine.converge(replace(FIRST, on_failure=OnFailure.WARN), SECOND)
    assert changes == ["enable and start b.service"]
    (warning,) = (event.text for event in machine.events if isinstance(event, Warned))
    assert warning.startswith("a.service")


def test_a_masked_unit_still_starts_before_the_one_that_needs_it(machine, units):
    units[0].enablement = "masked"
    machine.converge(FIRST, SECOND)
    assert starts(machine) == [["a.service"], ["b.service"]]


def test_a_restart_that_is_refused_is_not_taken_for_done_and_stops_the_next(machine, units):
    machine.converge(FIRST, SECOND)
    intercept(machine, lambda argv: argv[1] == "restart" and CommandResult(1, "", "refused"))
    with pytest.raises(Failure, match=r"a\.service failed to restart: refused"):
        machine.converge(File("/a", ""), File("/b", ""), FIRST, SECOND)
    assert not machine.ran("systemctl", "restart", "b.service")


def test_a_silent_units_failure_quotes_systemctl_without_its_notices(machine, units):
    said = "Created symlink /etc/b.service → /lib/b.service.\nJob for b.service failed.\n"
    intercept(machine, lambda argv: started_by(argv) and CommandResult(1, "", said))
    with pytest.raises(Failure, match=r"failed to start: Job for b\.service failed\.$"):
        machine.converge(replace(SECOND, retry=ONCE))


def test_a_call_that_hangs_is_blamed_on_the_unit_that_is_not_up(machine, units):
    def hang(argv):
        if started_by(argv):
            units[0].active = "active"
            raise Failure("did not finish", transient=True)

    units[0].enablement = units[1].enablement = "enabled"
    intercept(machine, hang)
    with pytest.raises(Failure, match="did not finish") as caught:
        machine.converge(FIRST, SECOND)
    assert caught.value.code == SECOND.code


def test_enablement_is_read_back_from_the_disk_and_not_from_systemds_memory(machine, units):
    machine.converge(FIRST, SECOND)
    Systemd(machine.host).set_enablement("disable", "a.service")
    assert Systemd(machine.host).state("a.service").remembered_enablement == "enabled"
    assert machine.converge(FIRST, SECOND) == ["enable a.service"]


@pytest.mark.parametrize("os", ["ubuntu-22.04", "ubuntu-24.04"])
def test_a_missing_unit_does_not_shift_the_enablement_of_the_others(tmp_path, os):
    machine = FakeMachine(tmp_path / "root", os)
    machine.install_unit("b.service", enablement="enabled")
    found = Systemd(machine.host).enablements("a.service", "b.service")
    assert found["a.service"] in ("", "not-found")
    assert found["b.service"] == "enabled"


def test_a_unit_that_nothing_needs_starts_before_the_run_ends(machine, units):
    late = replace(FIRST, needed_by=END_OF_RUN)
    machine.converge(late, SECOND)
    assert starts(machine) == [["b.service"], ["a.service"]]
    assert Ledger.load(machine.host).owned[late.key].phase == "test"


@pytest.mark.parametrize(
    ("first_provisioning", "order"), [(True, ["other", "slow"]), (False, ["slow", "other"])]
)
def test_only_a_new_node_goes_on_beside_a_slow_prefetch(machine, first_provisioning, order):
    done, fetched = [], threading.Event()
    slow = RunIfNeeded(
        "slow",
        "use the download",
        lambda _: done.append("slow"),
        lambda _: "slow" in done,
        prepare=lambda _: fetched.wait(),
        needed_by="last",
    )
    other = Probe("other", lambda _: done.append("other"))
    engine = Engine(machine.host, lambda _: None, undo, first_provisioning=first_provisioning)
    wait_for = engine.prefetcher.wait_for
    engine.prefetcher.wait_for = lambda step: (step is slow and fetched.set()) or wait_for(step)
    with closing(engine):
        engine.prefetcher.start(engine.host, [slow])
        engine.converge("first", lambda: PhasePlan.of("first", [slow, other]))
        engine.converge("last", lambda: PhasePlan.of("last", []))
    assert done == order


def test_one_write_of_the_ledger_comes_before_all_of_a_phases_new_files(machine, monkeypatch):
    files, written, write = [File(f"/etc/{n}", "") for n in range(3)], [], Files.write

    def checked(self, name, *rest):
        if name.startswith("/etc/"):
            ledger = Ledger.load(machine.host)
            assert f"file:{name}" in {*ledger.owned} & {*ledger.changes}
        written.append(name.rpartition("/")[2])
        write(self, name, *rest)

    monkeypatch.setattr(Files, "write", checked)
    machine.converge(*files, first_provisioning=True)
    assert written == ["ledger.json", "0", "1", "2", "ledger.json"]


def test_a_failed_phase_does_not_keep_claims_on_files_that_it_never_wrote(machine):
    def fail(_host):
        raise Failure("no")

    with pytest.raises(Failure):
        machine.converge(File("/a", ""), Probe("x", fail), File("/b", ""), first_provisioning=True)
    ledger = Ledger.load(machine.host)
    assert [*ledger.owned] == ledger.changes == ["file:/a"]
