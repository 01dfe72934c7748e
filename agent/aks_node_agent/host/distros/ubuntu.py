from aks_node_agent.host.distros.distro import Distro

UBUNTU = Distro(
    family="ubuntu",
    ssh_unit="ssh.service",
    trust_anchors="/usr/local/share/ca-certificates",
    update_trust=("update-ca-certificates", "--fresh"),
    trust_bundle="/etc/ssl/certs/ca-certificates.crt",
    package_suffix=".deb",
)
