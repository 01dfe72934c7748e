"""The GPU driver, MIG layout and GPU services."""

from dataclasses import dataclass

from aks_node_agent.config.model.option import option


@dataclass(frozen=True)
class GpuConfig:
    enable_nvidia: bool | None = option(
        None, "Set NVIDIA GPUs up. Default: where there is one, or a MIG field.", "GPU_NODE"
    )
    config_gpu_driver: bool = option(False, "Install the driver.", "CONFIG_GPU_DRIVER_IF_NEEDED")
    gpu_device_plugin: bool = option(False, "No effect.", "ENABLE_GPU_DEVICE_PLUGIN_IF_NEEDED")
    gpu_instance_profile: str = option(
        "", "One MIG profile, made as often as it fits.", "GPU_INSTANCE_PROFILE"
    )
    enable_amd_gpu: bool | None = option(None, "No effect.")
    managed_gpu_experience_afec_enabled: bool = option(
        False, "No effect.", "MANAGED_GPU_EXPERIENCE_AFEC_ENABLED"
    )
    enable_managed_gpu: bool = option(
        False, "Run the device plugin and DCGM.", "ENABLE_MANAGED_GPU"
    )
    mig_strategy: str = option(
        "",
        "How the device plugin names partitions.",
        "NVIDIA_MIG_STRATEGY",
        one_of=("None", "Single", "Mixed"),
    )
    mig_profile_layout: tuple[str, ...] = option(
        (),
        "Each GPU's MIG instances, in order. It overrides the other MIG fields.",
        "NVIDIA_MIG_PROFILE_LAYOUT",
    )
    enable_managed_gpu_dra: bool = option(False, "Run the DRA driver.", "ENABLE_MANAGED_GPU_DRA")
    mig_profiles: tuple[str, ...] = option(
        (), "The layout's older name: a list under `Mixed`, else one profile.", "MIG_PROFILES"
    )
