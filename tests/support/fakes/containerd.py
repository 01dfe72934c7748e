"""containerd, ctr, and the programs that an AKS image has cached for kubelet.

`machine.images` maps each reference in containerd's store to its labels. A cached program's text is
its name and version.
"""

from functools import cache

from aks_node_agent.host.commands import Command, CommandResult, run_process
from tests.support.fakes import image, program

KUBERNETES_VERSION = "1.34.3"
PAUSE_IMAGE = "mcr.microsoft.com/oss/v2/kubernetes/pause:3.10.2"
CONTAINERD_VERSIONS = {"ubuntu-22.04": "1.7.34", "ubuntu-24.04": "2.3.3", "azurelinux-3": "2.2.4"}


@image
def container_runtime(machine):
    machine.put("/usr/bin/containerd", CONTAINERD_VERSIONS[machine.os], 0o755)
    for path in ("bin/runc", "bin/openssl", "sbin/ip", "sbin/iptables"):
        machine.put(f"/usr/{path}", "", 0o755)
    machine.put("/usr/lib/systemd/system/containerd.service", "[Unit]\n")
    machine.images = {PAUSE_IMAGE: {"io.cri-containerd.pinned": "pinned"}}
    machine.cri_status = "ok"
    for plugin in ("bridge", "host-local", "loopback", "portmap"):
        machine.put(f"/opt/cni/bin/{plugin}", plugin, 0o755)
    for tool in ("kubelet", "kubectl"):
        machine.put(f"/opt/bin/{tool}-{KUBERNETES_VERSION}", f"{tool} v{KUBERNETES_VERSION}", 0o755)


@program("containerd")
def containerd(machine, command):
    assert command.argv[1:] == ("--version",)
    version = machine.files.text("/usr/bin/containerd")
    return CommandResult(0, f"containerd github.com/containerd/containerd/v2 {version} 06b99ca8\n")


@program("kubelet", "kubectl")
def kubernetes_tool(machine, command):
    return CommandResult(0, machine.files.text(command.argv[0]))


_remembered = cache(lambda argv, stdin: run_process(Command(argv, timeout=60, stdin=stdin)))


@image
def openssl_with_one_key(machine):
    """The real openssl, run once for each question that names no file: an RSA key is slow."""
    machine.programs["openssl"] = lambda _, it: (
        _remembered(it.argv, it.stdin) if it.argv[1] in ("req", "x509") else run_process(it)
    )


@program("ctr")
def ctr(machine, command):
    if machine.units["containerd.service"].active != "active":
        return CommandResult(1, "", 'ctr: failed to dial "/run/containerd/containerd.sock"')
    match [word for word in command.argv[1:] if not word.startswith("-") and word != "k8s.io"]:
        case ["plugins", "list"]:
            row = f"io.containerd.grpc.v1    cri    linux/amd64    {machine.cri_status}"
            return CommandResult(0, f"TYPE ID PLATFORMS STATUS\n{row}\n")
        case ["images", "list"]:
            return CommandResult(0, "\n".join(machine.images))
        case ["images", "tag", source, *names]:
            machine.images |= {name: dict(machine.images[source]) for name in names}
        case ["images", "label", name, label]:
            machine.images[name].update([label.split("=")])
        case ["images", "import", archive]:
            assert machine.files.exists(archive)
            base = next(word for word in command.argv if word.startswith("--base-name="))
            machine.images[f"{base.partition('=')[2]}:local"] = {}
        case other:
            raise AssertionError(other)
    return None
