import shlex

COMMAND = "/etc/systemd/system/kubelet.service.d/10-command.conf"


def flags_of(joinable, changes=(), **carried):
    """The flags in the ExecStart= that the phase would write."""
    text = joinable.files("kubelet", changes, **carried)[COMMAND].replace("\\\n", "")
    *_, line = (line for line in text.splitlines() if line.startswith("ExecStart="))
    return dict(word.split("=", 1) for word in shlex.split(line)[1:])


def with_flags(flags, **more):
    return {"kubelet_config": {"kubelet_flags": flags}, **more}
