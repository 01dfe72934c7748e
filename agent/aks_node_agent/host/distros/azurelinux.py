from aks_node_agent.host.distros.distro import Distro

AZURE_LINUX = Distro(
    family="azurelinux",
    ssh_unit="sshd.service",
    trust_anchors="/usr/share/pki/ca-trust-source/anchors",
    custom_anchors="/usr/share/pki/ca-trust-source/anchors",
    update_trust=("update-ca-trust",),
    trust_bundle="/etc/pki/tls/certs/ca-bundle.crt",
    package_suffix=".rpm",
    realm_packages=("realmd", "adcli", "sssd", "oddjob", "oddjob-mkhomedir"),
    primary_network="10-cloud-init-eth0.network",
    nic_metric=2000,
    upgrade_timers=("dnf-automatic-install.timer",),
    rival_upgrade_timers=("dnf-automatic-notifyonly.timer",),
    use_dhcp_domains=True,
)
