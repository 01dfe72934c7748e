"""The rig's keys and certificates. They are made on first use and protect nothing of value."""

from tests.rig import network
from tests.rig.cache import cached
from tests.rig.certificates import make_authority, make_signed
from tests.rig.support import run

NAMES = (network.API_SERVER_NAME, *network.DOWNLOADS_NAMES, network.BEHIND_PROXY_NAME)
ADDRESSES = ("127.0.0.1", network.API_SERVER_ADDRESS, network.DOWNLOADS_ADDRESS)


def credentials():
    """A directory with ca.{crt,key}, server.{crt,key} and ssh{,.pub}."""
    return cached("credentials", [NAMES, ADDRESSES], _create, "Creating keys and certificates")


def _create(directory):
    directory.chmod(0o700)
    make_authority(directory, "ca", days=7300)
    make_signed(directory, "server", NAMES, ADDRESSES, days=7300)
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "rig", "-f", directory / "ssh")
