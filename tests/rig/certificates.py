"""Certificates made by openssl, each as NAME.crt and NAME.key in a directory."""

from tests.rig.support import run


def make_authority(directory, name, *, days):
    _make(directory, name, days, "-addext", "keyUsage=critical,keyCertSign,digitalSignature")


def make_signed(directory, name, hosts=(), addresses=(), *, days, subject=None):
    """By the directory's authority `ca`."""
    options = ["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    if names := [*(f"DNS:{host}" for host in hosts), *(f"IP:{ip}" for ip in addresses)]:
        options += ["-addext", f"subjectAltName={','.join(names)}"]
    _make(directory, name, days, *options, subject=subject)


def _make(directory, name, days, *options, subject=None):
    run(
        *(
            "openssl",
            "req",
            "-x509",
            "-days",
            str(days),
            "-subj",
            subject or f"/CN={name}",
            "-noenc",
        ),
        *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
        *("-keyout", f"{name}.key", "-out", f"{name}.crt", *options),
        cwd=directory,
    )
