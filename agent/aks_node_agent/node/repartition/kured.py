"""Asks for a reboot with the file that kured and Debian's own tools look for."""

from aks_node_agent.host.machine import Host

SENTINEL = "/var/run/reboot-required"
_PACKAGES = f"{SENTINEL}.pkgs"
_TEXT = "aks-node-agent: a change of MIG mode needs a reboot\n"


def set_reboot_required(host: Host, required: bool) -> None:
    """Create the file, or remove it unless something else has come to need a reboot too."""
    files = host.files
    if required and not files.exists(SENTINEL):
        files.write(SENTINEL, _TEXT)
    elif not required and files.text(SENTINEL) == _TEXT and not files.exists(_PACKAGES):
        files.remove(SENTINEL)
