"""Checks of the way out of the node, in the order in which a connection needs them."""

import ssl
import time
from datetime import datetime, timezone
from email.utils import parsedate_to_datetime
from urllib.parse import urlsplit

from aks_node_agent.config.failure import ExitCode, Failure
from aks_node_agent.config.proxy import proxy_variables
from aks_node_agent.diagnosis.patient import Patient
from aks_node_agent.diagnosis.verdicts import Doubt, NotChecked, run_probes
from aks_node_agent.host import http, imds
from aks_node_agent.phases import join
from aks_node_agent.phases.join.connectivity import outbound_url
from aks_node_agent.phases.kubelet.credentials import CLUSTER_CA

_IMDS_SECONDS = 5
_DNS_CODES = (ExitCode.API_SERVER_DNS, ExitCode.API_SERVER_AZURE_DNS)
_EXPIRY_NOTICE = 30 * 86_400
_ODD_SKEW = 30
_HARMFUL_SKEW = 300  # Kubernetes backdates its certificates by five minutes.


def metadata_service(patient: Patient) -> str:
    if not (instance := imds.instance(patient.host.within(_IMDS_SECONDS))):
        raise NotChecked("this is not an Azure VM, and imds_url is not set")
    return f"this VM is a {instance.vm_size} in {instance.location}"


def dns(patient: Patient) -> str:
    url = patient.api_server.fields["server"]
    if http.proxy_for(url, patient.host.environment):
        raise NotChecked("the proxy resolves the API server's name")
    if (failure := patient.api_failure) and failure.code in _DNS_CODES:
        raise failure
    return f"{urlsplit(url).hostname} resolves"


def proxy(patient: Patient) -> str:
    host = patient.host
    if not proxy_variables(patient.config):
        raise NotChecked("the payload names no proxy")
    for url in filter(None, (patient.api_server.fields["server"], outbound_url(patient.config))):
        if through := http.proxy_for(url, host.environment):
            with http.request(host, "GET", url, verify=False) as response:
                if response.status_code == 407:
                    raise Failure(f"the proxy {http.server_of(through)} refuses the credentials")
            return f"{http.server_of(through)} reaches {http.server_of(url)}"
    raise NotChecked("neither the API server nor the outbound check goes through the proxy")


def outbound(patient: Patient) -> str:
    if not (url := outbound_url(patient.config)):
        raise NotChecked("the payload asks for no outbound check")
    run_probes(patient.host, join.preflight(patient.config, patient.facts), "outbound")
    return f"{http.server_of(url)} answers"


def api_server(patient: Patient) -> str:
    failure = patient.api_failure
    if failure and failure.code in _DNS_CODES:
        raise NotChecked("its name does not resolve")
    if failure and not isinstance(failure, http.Untrusted):
        raise failure
    return f"{patient.api_server.name} answers"


def certificate(patient: Patient) -> str:
    if isinstance(patient.api_failure, http.Untrusted):
        raise patient.api_failure
    patient.need_api_server()
    host = patient.host
    authority = patient.config.kubernetes_ca_cert.text() or host.files.text(CLUSTER_CA)
    if not authority:
        return "kubelet trusts it"
    said = host.run("openssl", "x509", "-noout", "-enddate", stdin=authority).stdout
    expiry = ssl.cert_time_to_seconds(said.strip().removeprefix("notAfter="))
    day = datetime.fromtimestamp(expiry, timezone.utc).date()
    if expiry - time.time() < _EXPIRY_NOTICE:
        raise Doubt(f"the cluster's CA expires on {day}", hint="Rotate the cluster's certificates.")
    return f"signed by the cluster's CA, which is valid until {day}"


def clock(patient: Patient) -> str:
    if (skew := _seconds_ahead(patient)) is None:
        asked = ("timedatectl", "show", "--property=NTPSynchronized", "--value")
        if patient.host.run(*asked, check=False).stdout.strip() != "yes":
            raise Doubt("no time server has set the clock")
        return "set by a time server"
    if abs(skew) < _ODD_SKEW:
        return "agrees with the API server's"
    cause = (
        f"the clock is {abs(skew):.0f} s {'ahead of' if skew > 0 else 'behind'} the API server's"
    )
    raise Failure(cause) if abs(skew) >= _HARMFUL_SKEW else Doubt(cause)


def _seconds_ahead(patient: Patient) -> float | None:
    try:
        if patient.api_failure and not isinstance(patient.api_failure, http.Untrusted):
            return None
        # Unverified and with no credential, since a wrong clock makes every certificate invalid.
        url = f"{patient.api_server.fields['server']}/version"
        with http.request(patient.host, "GET", url, verify=False) as response:
            return time.time() - parsedate_to_datetime(response.headers["Date"]).timestamp()
    except (NotChecked, Failure, KeyError, ValueError):
        return None
