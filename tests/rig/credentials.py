"""The rig's keys and certificates. They are made on first use and protect nothing of value."""

from tests.rig import network
from tests.rig.cache import cached
from tests.rig.support import run

NAMES = (network.API_SERVER_NAME, *network.DOWNLOADS_NAMES, network.BEHIND_PROXY_NAME)
ADDRESSES = ("127.0.0.1", network.API_SERVER_ADDRESS, network.DOWNLOADS_ADDRESS)


def credentials():
    """A directory with ca.{crt,key}, server.{crt,key} and ssh{,.pub}."""
    return cached("credentials", [NAMES, ADDRESSES], _create, "Creating keys and certificates")


def _create(directory):
    directory.chmod(0o700)

    def certificate(name, *options):
        run(
            *("openssl", "req", "-x509", "-days", "7300", "-subj", f"/CN=rig-{name}", "-noenc"),
            *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
            *("-keyout", f"{name}.key", "-out", f"{name}.crt", *options),
            cwd=directory,
        )

    names = [f"DNS:{name}" for name in NAMES] + [f"IP:{address}" for address in ADDRESSES]
    certificate("ca", "-addext", "keyUsage=critical,keyCertSign,digitalSignature")
    certificate(
        *("server", "-CA", "ca.crt", "-CAkey", "ca.key"),
        *("-addext", "basicConstraints=CA:FALSE", "-addext", f"subjectAltName={','.join(names)}"),
    )
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "rig", "-f", directory / "ssh")
