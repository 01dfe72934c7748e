"""The guest's view of the network. Only these addresses answer; there is no route out."""

NODE_NAME = "aks-rig-vmss000000"
NODE_ADDRESS = "10.0.2.15"
NODE_MAC = "52:54:00:12:34:56"

IMDS_ADDRESS = "10.0.2.100"
API_SERVER_ADDRESS = "10.0.2.101"
DOWNLOADS_ADDRESS = "10.0.2.102"
PROXY_ADDRESS = "10.0.2.103"

API_SERVER_NAME = "api.rig.test"
DOWNLOADS_NAME = "downloads.rig.test"
# The real payloads' outbound check asks for the second name.
DOWNLOADS_NAMES = (DOWNLOADS_NAME, "mcr.microsoft.com")
# Only the proxy can resolve this name for the download server.
BEHIND_PROXY_NAME = "behind-proxy.rig.test"

IMDS_URL = f"http://{IMDS_ADDRESS}"
PROXY_PORT = 3128

HOSTS_FILE = f"""\
127.0.0.1 localhost
{NODE_ADDRESS} {NODE_NAME}
{API_SERVER_ADDRESS} {API_SERVER_NAME}
{DOWNLOADS_ADDRESS} {" ".join(DOWNLOADS_NAMES)}
"""

DNS_ADDRESS, CLUSTER_DOMAIN = "10.96.0.53", "rig.example"
"""What the fixture `published` says of the cluster's DNS."""
