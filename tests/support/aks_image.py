"""The units that an AKS image has beyond a stock one, and a payload that uses them."""

UNITS = (
    "aks-log-collector.timer",
    "localdns-exporter.socket",
    "measure-tls-bootstrapping-latency.service",
    "node-exporter.service",
    "node-exporter-restart.path",
    "secure-tls-bootstrap.service",
    "snapshot-update.timer",
)
PAYLOAD = {
    "bootstrapping_config": {
        "bootstrapping_auth_method": "BOOTSTRAPPING_AUTH_METHOD_SECURE_TLS_BOOTSTRAPPING"
    },
    "local_dns_profile": {"enable_local_dns": True},
    "outbound_command": "curl https://mcr.microsoft.com/v2/",
}


def add_aks_units(machine):
    for unit in UNITS:
        machine.install_unit(unit)
    machine.put("/etc/node-exporter.d/skip_vhd_node_exporter")
    machine.put("/opt/bin/aks-secure-tls-bootstrap-client", "", 0o755)
