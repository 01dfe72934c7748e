"""The arguments that say which layout is meant, for `mig plan`, `mig apply`, `plan` and `apply`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from aks_node_agent.cli.output import show_warning
from aks_node_agent.config.failure import ExitCode, Failure

if TYPE_CHECKING:
    from aks_node_agent.config.model.node import NodeConfig
    from aks_node_agent.payload.findings import Finding
    from aks_node_agent.payload.raw import RawPayload

LAYOUT_HELP = """\b
LAYOUT is one of:
  3g,2x2g  7x1g.10gb     profiles for every GPU, with counts
  off  on                MIG off, or on with no instances
  '0-3=off;4,5=7x1g'     by GPU index; other GPUs are left as they are
  all-balanced           NVIDIA's standard names, such as all-1g.10gb
  any other name         from --mig-config, else from
                         /etc/aks-node-agent/mig.d/*.yaml"""

mig_config_option: Callable[[Callable[..., Any]], Callable[..., Any]] = click.option(
    "--mig-config",
    metavar="FILE",
    type=click.Path(allow_dash=True, readable=False),
    help="A mig-parted file, or a ConfigMap with one, in which to look LAYOUT up."
    " LAYOUT is optional if the file defines only one layout.",
)


def read_if_given(file: str | None) -> "RawPayload | None":
    if file is None:
        return None
    from aks_node_agent.cli.payload import read_file

    return read_file(file)


def read_gpu_part(file: str) -> "NodeConfig":
    """Read a payload, and judge its GPU part as `validate` does. The rest may be incomplete."""
    from aks_node_agent.cli.payload import read_file
    from aks_node_agent.payload.findings import BadPayload
    from aks_node_agent.payload.reader import read, read_unvalidated

    _refuse_mig_config(raw := read_file(file))
    config = read_unvalidated(raw).config
    try:
        findings = read(raw).warnings
    except BadPayload as refusal:
        findings = refusal.findings
    findings = tuple(filter(_bears_on_gpus, findings))
    for finding in findings:
        if not finding.is_error:
            show_warning(str(finding))
    if errors := [finding for finding in findings if finding.is_error]:
        failure = BadPayload(*errors, source=raw.source)
        if all(finding.rule == "mig" for finding in errors):
            failure.code = ExitCode.MIG_LAYOUT
        raise failure
    return config


def _bears_on_gpus(finding: "Finding") -> bool:
    # An unknown name at the top may be a misspelt `gpu_config`, or one of its fields.
    is_stray = finding.rule == "unknown-field" and "." not in finding.path
    return is_stray or (finding.path.startswith("gpu_config") and finding.rule != "unused")


def _refuse_mig_config(raw: "RawPayload") -> None:
    from aks_node_agent.payload.mig_config import is_mig_config

    if is_mig_config(raw):
        raise Failure(
            f"{raw.source} is a mig-parted file, not a payload",
            ExitCode.BAD_INPUT,
            hint="Give it as --mig-config FILE.",
        )
