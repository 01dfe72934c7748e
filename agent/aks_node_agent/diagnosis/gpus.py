"""Checks of the GPUs, from the driver up to what the scheduler is offered."""

from collections.abc import Mapping, Sequence

from aks_node_agent.config.failure import Failure
from aks_node_agent.diagnosis.patient import Patient
from aks_node_agent.diagnosis.verdicts import Doubt, NotChecked, run_probes
from aks_node_agent.host.journal import gpu_driver_lines
from aks_node_agent.host.nvml.model import Gpu
from aks_node_agent.mig import partitioner
from aks_node_agent.mig.layout import MIG_OFF
from aks_node_agent.mig.planner import MIG_PREFIX, WHOLE_GPU, Plan, plan_gpu
from aks_node_agent.mig.wording import name_gpus
from aks_node_agent.phases import fabric_manager, gpu_driver
from aks_node_agent.phases.gpu import intent, units
from aks_node_agent.phases.gpu.intent import Advertiser


def driver(patient: Patient) -> str:
    patient.need_gpus()
    steps = gpu_driver.steps(patient.config, patient.facts)
    run_probes(patient.host, steps, "gpus-on-bus", "nvml", "nvidia-smi")
    if errors := [line for line in gpu_driver_lines(patient.host) if "Xid" in line]:
        raise Doubt(
            f"the kernel has logged {errors[-1][errors[-1].index('Xid') :]}",
            hint="Look the number up in NVIDIA's Xid catalogue: a workload causes some of them.",
        )
    survey = patient.survey()
    return f"{survey.driver_version} answers for {_named(survey.gpus)}"


def fabric(patient: Patient) -> str:
    patient.survey()
    steps = fabric_manager.steps(patient.config, patient.facts)
    if run_probes(patient.host, steps, "fabric-manager-version", "fabric"):
        return "fabric manager is running, and the fabric is ready"
    if patient.facts.nvswitches:
        raise Doubt(
            "the payload turns fabric manager off on an NVSwitch board",
            hint="CUDA fails without it: do not set GPU_NEEDS_FABRIC_MANAGER to false.",
        )
    raise NotChecked("this VM has no NVSwitch")


def partitions(patient: Patient) -> str:
    gpus = patient.survey().gpus
    if layout := intent.layout(patient.config, patient.facts):
        if wrong := [gpu for gpu in gpus if not partitioner.holds(gpu, layout)]:
            raise Failure(f"the layout {layout} is not on {_named(wrong)}")
        return f"the layout {layout} is on {_named(gpus)}"
    if empty := _empty(gpus):
        raise Doubt(
            f"MIG is on with no instance on {_named(empty)}, so CUDA finds no device there",
            hint="Partition it, or run `aks-node-agent mig clear`.",
        )
    raise NotChecked("the payload asks for no MIG layout")


def allocatable(patient: Patient) -> str:
    gpus, advertiser = patient.survey().gpus, intent.advertiser(patient.config, patient.facts)
    if advertiser is Advertiser.DRA_DRIVER:
        raise NotChecked("the DRA driver offers the GPUs, as ResourceSlices")
    resources = patient.node_object()["status"].get("allocatable", {})
    offered = {
        name: int(count)
        for name, count in sorted(resources.items())
        if name.startswith((WHOLE_GPU, MIG_PREFIX)) and count.isdecimal() and int(count)
    }
    mixed = intent.plugin_strategy(patient.config, patient.facts) == "mixed"
    held = Plan(tuple(plan_gpu(gpu, MIG_OFF) for gpu in gpus)).resources_before
    # Somebody else's device plugin may have another strategy than the payload's.
    if offered and offered in (held(mixed), held(mixed if advertiser else not mixed)):
        return f"the Node offers {_listed(offered)}"
    cause = f"the Node offers {_listed(offered)}, but the GPUs hold {_listed(held(mixed))}"
    if (empty := _empty(gpus)) and not (mixed or offered):
        raise Failure(
            f"{cause}: there is no instance on {_named(empty)}",
            hint="Under the strategy `single` one empty GPU hides them all. Partition it with "
            "`aks-node-agent apply`, then restart the device plugin.",
        )
    if advertiser:
        unit = units.DEVICE_PLUGIN
        raise Failure(cause, hint=f"See `journalctl -u {unit}`, and restart that unit.")
    if not offered:
        hint = "Deploy NVIDIA's device plugin, or delete its pod on this node so that it restarts."
        raise Doubt(cause, hint=hint)
    raise Failure(cause)


def _empty(gpus: Sequence[Gpu]) -> list[Gpu]:
    return [gpu for gpu in gpus if gpu.mig_enabled and not any(it.computes for it in gpu.instances)]


def _named(gpus: Sequence[Gpu]) -> str:
    return name_gpus([gpu.index for gpu in gpus]) if gpus else "no GPU"


def _listed(resources: Mapping[str, int]) -> str:
    return ", ".join(f"{count} x {name}" for name, count in resources.items()) or "no GPU"
