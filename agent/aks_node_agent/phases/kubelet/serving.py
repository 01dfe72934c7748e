"""kubelet's self-signed serving certificate, for a node on which the cluster signs none."""

from collections.abc import Iterator
from dataclasses import dataclass

from aks_node_agent.config.failure import ExitCode
from aks_node_agent.config.model.node import NodeConfig
from aks_node_agent.engine.actions import RunIfNeeded
from aks_node_agent.engine.step import PlanItem
from aks_node_agent.host import records
from aks_node_agent.host.facts import Facts
from aks_node_agent.host.machine import Host
from aks_node_agent.payload.kubelet.stated import rotation_is_asked_for, stated_options
from aks_node_agent.phases.kubelet.credentials import CERTIFICATES

SERVING_CERTIFICATE = f"{CERTIFICATES}/kubeletserver.crt"
SERVING_KEY = f"{CERTIFICATES}/kubeletserver.key"
_NO_ROTATION_TAG = "aks-disable-kubelet-serving-certificate-rotation"
# The kind that kubelet itself makes under rotation. It takes 5 ms, and an RSA key up to 500.
_ECDSA = ("ec", "-pkeyopt", "ec_paramgen_curve:P-256")
_RSA = ("rsa:2048",)


def serving_certificate_steps(config: NodeConfig, facts: Facts) -> Iterator[PlanItem]:
    if not serving_is_rotated(config, facts):
        pair = _Pair(facts.hostname, _needs_rsa(config))
        yield RunIfNeeded(
            "serving-certificate",
            f"make {SERVING_CERTIFICATE}",
            pair.install,
            pair.is_installed,
            prepare=pair.make_spare,
            code=ExitCode.KUBELET_START,
        )


def serving_is_rotated(config: NodeConfig, facts: Facts) -> bool:
    opted_out = facts.instance is not None and facts.instance.tag_is_true(_NO_ROTATION_TAG)
    return rotation_is_asked_for(config) and not opted_out


def _needs_rsa(config: NodeConfig) -> bool:
    """Return True if the payload's cipher suites leave a TLS 1.2 client none for an ECDSA key."""
    stated = stated_options(config)
    suites = stated.flags.get("--tls-cipher-suites") or stated.settings.get("tlsCipherSuites")
    return bool(suites) and "_ECDSA_" not in str(suites)


@dataclass(frozen=True)
class _Pair:
    hostname: str
    needs_rsa: bool

    def is_installed(self, host: Host) -> bool:
        certificate = host.files.text(SERVING_CERTIFICATE)
        if not (certificate and host.files.exists(SERVING_KEY)):
            return False
        check = ("openssl", "x509", "-noout", "-text", "-checkhost", self.hostname)
        # openssl would spend most of its time loading the trust store, which this does not use.
        no_trust = {"SSL_CERT_FILE": "/dev/null"}
        said = host.run(*check, stdin=certificate, check=False, environment=no_trust).stdout
        return "does match" in said and ("rsaEncryption" in said or not self.needs_rsa)

    def make_spare(self, host: Host) -> None:
        """Generate the pair in advance, beside the earlier phases."""
        if not host.files.exists(SERVING_KEY):
            host.files.write(self._spare(host), self._generate(host), 0o600)

    def install(self, host: Host) -> None:
        pair = host.files.text(self._spare(host)) or self._generate(host)
        key, heading, certificate = pair.partition("-----BEGIN CERTIFICATE-----")
        # First, so that a kill cannot leave the old certificate beside the new key.
        host.files.remove(SERVING_CERTIFICATE)
        host.files.write(SERVING_KEY, key, 0o600)
        host.files.remove(self._spare(host))
        host.files.write(SERVING_CERTIFICATE, heading + certificate)

    def _generate(self, host: Host) -> str:
        """Return a new key followed by its self-signed certificate, as PEM."""
        key = ("-newkey", *(_RSA if self.needs_rsa else _ECDSA), "-nodes", "-keyout", "-")
        names = ("-subj", f"/CN={self.hostname}", "-addext", f"subjectAltName=DNS:{self.hostname}")
        return host.run("openssl", "req", "-x509", "-days", "7300", *key, *names).stdout

    def _spare(self, host: Host) -> str:
        return (records.SPARE_SERVING_KEYS / f"{self.hostname}.pem").path(host)
