"""GPUs and their instances in a few words."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

from aks_node_agent.host.nvml.model import Gpu, Placement


def name_gpus(indices: Sequence[int]) -> str:
    """`GPU 2`, or `GPUs 0-3,6`."""
    runs = [
        [index for _, index in run]
        for _, run in groupby(enumerate(sorted(indices)), key=lambda pair: pair[1] - pair[0])
    ]
    ranges = (f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"GPU{'s' * (len(indices) > 1)} {','.join(ranges)}"


def alike(texts: Mapping[int, str]) -> dict[str, str]:
    """Each distinct text, under the name of the GPUs that share it."""
    indices: dict[str, list[int]] = {}
    for index, text in sorted(texts.items()):
        indices.setdefault(text, []).append(index)
    return {name_gpus(group): text for text, group in indices.items()}


def by_gpu(texts: Mapping[int, str]) -> list[str]:
    return [f"{gpus}: {text}" for gpus, text in alike(texts).items()]


def listed(placements: Iterable[Placement]) -> str:
    return ", ".join(placement.profile.name for placement in placements)


def mode_of(gpu: Gpu) -> str:
    if not gpu.mig_capable:
        return "no MIG"
    now, pending = ("on" if mode else "off" for mode in (gpu.mig_enabled, gpu.mig_pending))
    return f"MIG {now}" if now == pending else f"MIG {now} ({pending} after a reboot)"


def contents_of(gpu: Gpu) -> str:
    if not gpu.mig_enabled:
        return mode_of(gpu)
    names = (f"{i.profile.name} ({i.flaw})" if i.flaw else i.profile.name for i in gpu.instances)
    return ", ".join(names) or f"{mode_of(gpu)} with no instances"
