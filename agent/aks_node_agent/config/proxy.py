"""The payload's proxy as environment variables."""

from aks_node_agent.config.model import NodeConfig


def proxy_variables(config: NodeConfig) -> dict[str, str]:
    """Each in both cases, since some programs read only one. Empty when there is no proxy."""
    proxy = config.http_proxy_config
    if not (proxy.http_proxy or proxy.https_proxy):
        return {}
    values = {
        "HTTP_PROXY": proxy.http_proxy,
        "HTTPS_PROXY": proxy.https_proxy,
        "NO_PROXY": ",".join(proxy.no_proxy_entries),
    }
    return {
        spelling: value
        for name, value in values.items()
        if value
        for spelling in (name, name.lower())
    }
