"""`new-payload`: a payload for a running cluster."""

import re

import click

from aks_node_agent.cli.output import json_option, show, show_json, show_progress, show_warning
from aks_node_agent.config.text import duration_seconds
from aks_node_agent.payload.raw import RawPayload

_DEFAULT_TTL = "24h"
_TTL = re.compile(r"0|(?:[0-9]{1,6}[hms]){1,3}")


@click.command(
    "new-payload",
    epilog="""\b
Examples:
  aks-node-agent new-payload --create-token > payload.yaml
  aks-node-agent new-payload --context gpu --create-token --ttl 2h \\
      --vm-size Standard_ND96isr_H100_v5 --mig-layout MIG3g,MIG2g,MIG2g""",
)
@click.option("--kubeconfig", type=click.Path(), metavar="FILE", help="As for kubectl.")
@click.option("--context", metavar="NAME", help="Default: the kubeconfig's current context.")
@click.option(
    "--api-server",
    metavar="HOST[:PORT]",
    help="The API server's address for nodes, if it differs from the kubeconfig's.",
)
@click.option("--create-token", is_flag=True, help="Make a bootstrap token in the cluster.")
@click.option(
    "--ttl",
    metavar="DURATION",
    help=f"The token's lifetime, such as 90m, or 0 for no expiry. Default: {_DEFAULT_TTL}.",
)
@click.option("--vm-size", metavar="SIZE", help="The VM size. A GPU size adds `gpu_config`.")
@click.option("--mig-layout", metavar="LAYOUT", help="Each GPU's MIG profiles, joined by commas.")
@json_option
def new_payload(
    kubeconfig: str | None,
    context: str | None,
    api_server: str | None,
    create_token: bool,
    ttl: str | None,
    vm_size: str | None,
    mig_layout: str | None,
    as_json: bool,
) -> None:
    """Print a commented payload for a node of your cluster.

    The command reads the cluster through kubectl, and changes nothing without --create-token.
    """
    from aks_node_agent.host.kubectl import Kubectl
    from aks_node_agent.payload.new import cluster, document, token
    from aks_node_agent.payload.reader import read

    if ttl is not None and not create_token:
        raise click.UsageError("--ttl needs --create-token.")
    if ttl is not None and not _TTL.fullmatch(ttl):
        raise click.BadParameter("Write it like 24h or 1h30m, or 0.", param_hint="--ttl")
    gpu_part = list(document.gpu_fields(vm_size, mig_layout, show_warning))
    kubectl = Kubectl(kubeconfig, context)
    found = cluster.describe(kubectl, api_server, show_warning)

    # With a token either way, and before the cluster has it: a refusal must leave nothing behind.
    made = token.new_token(duration_seconds(ttl or _DEFAULT_TTL))
    fields = [*document.cluster_fields(found, made), *gpu_part]
    for finding in read(RawPayload("the new payload", document.as_yaml(fields).encode())).warnings:
        show_warning(str(finding))

    if create_token:
        name = token.register(kubectl, made, show_warning)
        show_progress(f"Created the Secret kube-system/{name}. Deleting it revokes the token.")
    else:
        fields = [*document.cluster_fields(found, None), *gpu_part]
        show_warning("the payload needs a bootstrap token: fill one in, or pass --create-token")
    if as_json:
        show_json(document.as_tree(fields))
    else:
        show(document.as_yaml(fields))
