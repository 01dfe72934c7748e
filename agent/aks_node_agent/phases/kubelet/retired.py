"""What producers of payloads still send and kubelet no longer takes, by the minor version from
which it is dropped. kubelet exits on a flag that it does not know."""

_DOCKERSHIM = (
    "--cni-bin-dir",
    "--cni-cache-dir",
    "--cni-conf-dir",
    "--docker-endpoint",
    "--dynamic-config-dir",
    "--image-pull-progress-deadline",
    "--network-plugin",
    "--network-plugin-mtu",
    "--non-masquerade-cidr",
)
_LOG_FILES = (
    "--add-dir-header",
    "--alsologtostderr",
    "--log-dir",
    "--log-file",
    "--log-file-max-size",
    "--log-backtrace-at",
    "--logtostderr",
    "--one-output",
    "--skip-headers",
    "--skip-log-headers",
    "--stderrthreshold",
)

RETIRED_FLAGS = {
    **dict.fromkeys(_DOCKERSHIM, 24),
    **dict.fromkeys(_LOG_FILES, 26),
    "--container-runtime": 27,
    "--master-service-namespace": 27,
    "--iptables-drop-bit": 28,
    "--iptables-masquerade-bit": 28,
    "--azure-container-registry-config": 30,
    "--keep-terminated-pod-volumes": 31,
    "--cloud-config": 34,
    "--register-schedulable": 34,
    "--streaming-connection-idle-timeout": 34,
    "--pod-infra-container-image": 35,
}
RETIRED_SETTINGS = {"streamingConnectionIdleTimeout": 34}
