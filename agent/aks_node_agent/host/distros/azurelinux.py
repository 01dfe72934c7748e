from aks_node_agent.host.distros.distro import Distro

AZURE_LINUX = Distro(
    family="azurelinux",
    ssh_unit="sshd.service",
    trust_anchors="/usr/share/pki/ca-trust-source/anchors",
    update_trust=("update-ca-trust",),
    trust_bundle="/etc/pki/tls/certs/ca-bundle.crt",
    package_suffix=".rpm",
)
