import pytest

from aks_node_agent.config.failure import Failure
from aks_node_agent.config.settings import Settings, load_settings


@pytest.fixture
def etc(tmp_path):
    (tmp_path / "agent.toml.d").mkdir()
    return tmp_path


def test_drop_ins_override_the_file_in_the_order_of_their_names_and_variables_override_all(etc):
    for name, text in {
        "agent.toml": 'reboot = "never"\nhealth_interval = 1\ndrift = "repair"',
        "agent.toml.d/20-pool.toml": "health_interval = 3",
        "agent.toml.d/10-image.toml": 'health_interval = 2\nmig_control = "label"',
        "agent.toml.d/30-old.toml.bak": "health_interval = 4",
        "agent.toml.d/.#40-open-in-an-editor.toml": "health_interval = 5",
    }.items():
        (etc / name).write_text(text)
    found = load_settings({"AKS_NODE_AGENT_DRIFT": "report"}, etc / "agent.toml")
    assert found == Settings(reboot="never", health_interval=3, mig_control="label")


@pytest.mark.parametrize("text", ["helth_interval = 1", 'mig_control = "labels"', "= 1"])
def test_an_error_names_the_drop_in(etc, text):
    (etc / "agent.toml.d/pool.toml").write_text(text)
    with pytest.raises(Failure, match=r"agent\.toml\.d/pool\.toml: "):
        load_settings({}, etc / "agent.toml")
