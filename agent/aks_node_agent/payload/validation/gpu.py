"""The MIG fields, and the layout against the VM size's GPU where the catalogue knows it."""

from collections.abc import Iterator

from aks_node_agent.config.model import GpuConfig, NodeConfig
from aks_node_agent.mig.layout import BadLayout, Layout, parse_name, wanted_layout
from aks_node_agent.payload.findings import Finding, error, warning


def check(config: NodeConfig) -> Iterator[Finding]:
    gpu = config.gpu_config
    fields = ("mig_profile_layout", "mig_profiles", "gpu_instance_profile")
    if not (field := next((field for field in fields if getattr(gpu, field)), "")):
        return
    path = f"gpu_config.{field}"
    if field == "mig_profiles" and gpu.gpu_instance_profile:
        hint = "Remove one of them, or give the list as mig_profile_layout."
        yield error(path, "contradiction", "cannot be set beside gpu_instance_profile", hint)
    if misnamed := list(_check_names(path, getattr(gpu, field))):
        yield from misnamed
        return
    try:
        if layout := wanted_layout(gpu):
            yield from _check_use(path, gpu, layout)
            if config.vm_size and gpu.enable_nvidia is not False:
                _check_fit(layout, config.vm_size)
    except BadLayout as problem:
        yield error(path, "mig", problem.cause, problem.hint)


def _check_names(path: str, names: str | tuple[str, ...]) -> Iterator[Finding]:
    if isinstance(names, str):
        by_path = {path: names}
    else:
        by_path = {f"{path}[{index}]": name for index, name in enumerate(names)}
    for name_path, name in by_path.items():
        try:
            parse_name(name)
        except BadLayout as problem:
            yield error(name_path, "mig", problem.cause, problem.hint)


def _check_use(path: str, gpu: GpuConfig, layout: Layout) -> Iterator[Finding]:
    if gpu.enable_nvidia is False:
        yield warning(path, "no-effect", "has no effect, since enable_nvidia is false")
    elif layout.is_mixed and gpu.mig_strategy == "Single":
        message = (
            "Single cannot advertise different profiles, so the device plugin must run as mixed"
        )
        yield warning("gpu_config.mig_strategy", "contradiction", message, "Set it to Mixed.")


def _check_fit(layout: Layout, vm_size: str) -> None:
    from aks_node_agent.mig import catalogue

    if size := catalogue.vm_size(vm_size):
        catalogue.check_layout(layout, size.card)
