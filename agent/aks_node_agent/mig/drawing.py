"""Draws GPUs' memory slots and MIG plans in ASCII. Words, not colours, give each slot's state."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from aks_node_agent.mig.model import (
    Gpu,
    Instance,
    Placement,
    describe_contents,
    describe_mode,
    group_by_text,
)
from aks_node_agent.mig.planner import GpuPlan, MigPlan
from aks_node_agent.mig.solver import slot_count

_MARGIN = 6
_SLOT_WIDTH = 9
"""The width of a slot, including its left border. Eight slots then fit 80 columns."""


@dataclass(frozen=True)
class _Box:
    start: int
    size: int
    title: str
    note: str


def draw_gpus(gpus: Iterable[Gpu]) -> str:
    """Draw the GPUs' current instances. Identical GPUs are drawn once."""
    return _join({gpu.index: _draw_gpu(gpu) for gpu in gpus})


def draw_plan(plan: MigPlan) -> str:
    left = {
        gpu.index: f"{gpu.name}, {describe_contents(gpu)}\n- not named, so left as it is"
        for gpu in plan.unnamed
    }
    return _join({each.gpu.index: _draw_change(each) for each in plan.gpus} | left)


def _join(pictures: dict[int, str]) -> str:
    return "\n\n".join(f"{gpus}: {picture}" for gpus, picture in group_by_text(pictures).items())


def _draw_gpu(gpu: Gpu) -> str:
    lines = [f"{gpu.name}, {describe_mode(gpu)}"]
    if gpu.mig_enabled and not gpu.virtual:
        boxes = [_box(instance, _condition(instance)) for instance in gpu.instances]
        lines += _grid({"": boxes}, slot_count(gpu.profiles))
    elif gpu.mig_enabled:
        lines += [f"MIG device {uuid}" for uuid in gpu.device_uuids]
    for instance in gpu.instances:
        if instance.defect:
            lines.append(f"{instance} has {instance.defect}")
        lines += [f"{instance} is in use by {holder}" for holder in instance.holders]
    return "\n".join([*lines, *(f"in use by {holder}" for holder in gpu.holders)])


def _draw_change(plan: GpuPlan) -> str:
    staying = [_box(i, "kept") for i in plan.kept] + [_box(i, "repaired") for i in plan.repaired]
    rows = {}
    if plan.removed:
        rows["now"] = staying + [_box(instance, "removed") for instance in plan.removed]
    if plan.target:
        added = [_box(placement, "added") for placement in plan.added]
        rows["after" if rows else ""] = staying + added
    slots = slot_count([*plan.gpu.profiles, *(placement.profile for placement in plan.target)])
    actions = [f"- {action}" for action in plan.actions()] or ["no change"]
    return "\n".join([f"{plan.gpu.name}, {describe_mode(plan.gpu)}", *_grid(rows, slots), *actions])


def _condition(instance: Instance) -> str:
    if instance.holders:
        return "busy"
    return "idle" if instance.is_whole else "broken"


def _box(placement: Placement, note: str) -> _Box:
    return _Box(placement.start, placement.size, placement.profile.name, note)


def _grid(rows: dict[str, list[_Box]], slots: int) -> list[str]:
    if not rows:
        return []
    narrow = [box for boxes in rows.values() for box in boxes if box.size == 1]
    width = max([_SLOT_WIDTH, *(len(box.title) + 1 for box in narrow)])
    lines = ["slot".ljust(_MARGIN) + "".join(f" {slot}".ljust(width) for slot in range(slots))]
    above: list[_Box] = []
    for label, boxes in rows.items():
        row = _with_free_slots(boxes, slots)
        lines.append(_rule([*above, *row], slots, width))
        for margin, texts in ((label, [b.title for b in row]), ("", [b.note for b in row])):
            cells = (text.center(b.size * width - 1) for text, b in zip(texts, row, strict=True))
            lines.append(f"{margin:{_MARGIN}}|{'|'.join(cells)}|")
        above = row
    return [line.rstrip() for line in (*lines, _rule(above, slots, width))]


def _with_free_slots(boxes: Sequence[_Box], slots: int) -> list[_Box]:
    taken = {slot for box in boxes for slot in range(box.start, box.start + box.size)}
    free = [_Box(slot, 1, "", "free") for slot in range(slots) if slot not in taken]
    return sorted([*boxes, *free], key=lambda box: box.start)


def _rule(boxes: Sequence[_Box], slots: int, width: int) -> str:
    edges = {box.start for box in boxes}
    parts = (("+" if slot in edges else "-").ljust(width, "-") for slot in range(slots))
    return f"{' ' * _MARGIN}{''.join(parts)}+"
