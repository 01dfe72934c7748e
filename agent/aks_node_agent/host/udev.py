"""PCI devices, as udev reports them."""

from dataclasses import dataclass

NVIDIA = 0x10DE
_DISPLAY_CLASSES = (0x030000, 0x030200)
_BRIDGE_CLASS = 0x068000


@dataclass(frozen=True)
class PciDevice:
    address: str
    """The whole address: Azure gives each GPU its own domain and the same bus and slot."""
    vendor: int
    device: int
    device_class: int

    @property
    def is_gpu(self) -> bool:
        return self.vendor == NVIDIA and self.device_class in _DISPLAY_CLASSES

    @property
    def is_nvswitch(self) -> bool:
        return self.vendor == NVIDIA and self.device_class == _BRIDGE_CLASS


def scan_pci() -> tuple[PciDevice, ...]:
    import pyudev

    found = []
    for device in pyudev.Context().list_devices(subsystem="pci"):
        vendor, model = device.properties["PCI_ID"].split(":")
        device_class = int(device.properties["PCI_CLASS"], 16)
        found.append(PciDevice(device.sys_name, int(vendor, 16), int(model, 16), device_class))
    return tuple(sorted(found, key=lambda device: device.address))
