"""What the package's removal warns of."""

import pytest

from tests.support.labelled import PAYLOAD


def warnings(fleet):
    ran = fleet.agent.run("warn-of-removal")
    assert ran.code == 0
    return ran.err


@pytest.mark.parametrize("owner", ["agent", "operator"])
def test_a_node_with_a_layout_is_warned_whoever_owns_the_driver(new_fleet, owner):
    assert warnings(new_fleet) == ""
    new_fleet.start(PAYLOAD, mig_control="payload").agent.configure(gpu_driver_owner=owner)
    assert "MIG4g,MIG3g" in warnings(new_fleet)


def test_a_node_with_no_instances_to_lose_is_not_and_a_cordon_is_named(fleet):
    fleet.label("off")
    assert warnings(fleet) == ""
    fleet.nvml.busy(4242)
    fleet.label("7g")
    assert "kubectl uncordon" in warnings(fleet)
