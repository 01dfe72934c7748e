from tests.support.payloads import JOINABLE, findings_of


def test_unused_fields_share_one_warning_that_says_why():
    stated = {
        "kube_proxy_url": "example.com/kube-proxy:v1",
        "http_proxy_config": {"no_proxy_entries": ["localhost", "10.0.0.0/8"]},
        "gpu_config": {"enable_nvidia": False, "enable_amd_gpu": False, "enable_managed_gpu": True},
    }
    (finding,) = findings_of(JOINABLE | stated)
    assert finding.summary == (
        "these have no effect: http_proxy_config.no_proxy_entries (without a proxy); "
        "gpu_config.enable_managed_gpu (when enable_nvidia is false); kube_proxy_url (on any node)"
    )
