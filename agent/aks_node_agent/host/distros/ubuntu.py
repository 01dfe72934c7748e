from aks_node_agent.host.distros.distro import Distro

UBUNTU = Distro(
    family="ubuntu",
    ssh_unit="ssh.service",
    trust_anchors="/usr/local/share/ca-certificates",
    custom_anchors="/usr/local/share/ca-certificates/certs",
    update_trust=("update-ca-certificates", "--fresh"),
    trust_bundle="/etc/ssl/certs/ca-certificates.crt",
    package_suffix=".deb",
    realm_packages=(
        *("realmd", "adcli", "packagekit", "samba-common-bin"),
        *("sssd", "sssd-tools", "libnss-sss", "libpam-sss"),
    ),
    primary_network="10-netplan-eth0.network",
    nic_metric=100,
    upgrade_timers=("apt-daily.timer", "apt-daily-upgrade.timer"),
    apt=True,
    bypass_resolver_stub=True,
    scripted_motd=True,
    deny_vulnerable_modules=True,
)
