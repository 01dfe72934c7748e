import errno
import os

import pytest


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a link to another user")
@pytest.mark.parametrize(
    "change",
    [
        lambda files: files.write("/var/log/azure/secret", "ours"),
        lambda files: files.write("/var/log/azure/deeper/new", "ours"),
        lambda files: files.append("/var/log/azure/secret", "ours"),
        lambda files: files.write_in_place("/var/log/azure/secret", "ours"),
        lambda files: files.make_directory("/var/log/azure", 0o777),
        lambda files: files.rename("/var/log/azure/secret", "/stolen"),
        lambda files: files.remove("/var/log/azure/secret"),
        lambda files: files.append("/var/log/link", "ours"),
        lambda files: files.write_in_place("/var/log/link", "ours"),
    ],
)
def test_a_link_that_another_user_planted_is_not_followed(machine, change):
    files = machine.files
    machine.put("/private/secret", "theirs")
    for name, target in (("azure", "/private"), ("link", "/private/secret")):
        files.symlink(f"/var/log/{name}", str(files.path(target)))
        os.lchown(files.path(f"/var/log/{name}"), 1000, 1000)
    with pytest.raises(OSError, match=rf"Errno {errno.ELOOP}\b"):
        change(files)
    assert (files.glob("/private/*"), files.mode("/private")) == (["/private/secret"], 0o755)
    assert files.text("/private/secret") == "theirs"


def test_the_systems_own_links_are_followed(machine):
    machine.files.symlink("/var/run", "../run")
    machine.files.write("/var/run/cdi/nvidia.yaml", "ours")
    assert machine.files.text("/run/cdi/nvidia.yaml") == "ours"
