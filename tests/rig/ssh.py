"""Root's shell in the guest, over one shared SSH connection."""

import subprocess

from tests.rig.archives import as_bytes
from tests.rig.credentials import credentials
from tests.rig.support import RigError, tied, wait_until

GUEST_PORT = 2222
BOOT_ID = "cat /proc/sys/kernel/random/boot_id"


class Ssh:
    """Reaches the VM whose files are in `directory`, from any process."""

    def __init__(self, directory):
        self._config = directory / "ssh_config"

    def configure(self, port):
        self._config.write_text(f"""\
            Hostname 127.0.0.1
            Port {port}
            User root
            IdentityFile "{credentials() / "ssh"}"
            IdentitiesOnly yes
            BatchMode yes
            StrictHostKeyChecking no
            UserKnownHostsFile /dev/null
            LogLevel ERROR
            ConnectTimeout 30
            ServerAliveInterval 2
            ServerAliveCountMax 90
            ControlMaster auto
            ControlPath "{self._config.with_name("ssh.socket")}"
            ControlPersist yes
        """)

    def command(self, *options):
        return tied("ssh", "-F", self._config, *options, "node")

    def run(self, script, stdin=b"", timeout=600):
        """The finished command, whatever its exit status, with its outputs as text."""
        try:
            done = subprocess.run(
                [*self.command(), script],
                input=as_bytes(stdin),
                capture_output=True,
                timeout=timeout,
            )
        except subprocess.TimeoutExpired:
            raise RigError(f"In the VM, `{script}` took more than {timeout} s") from None
        done.stdout = done.stdout.decode(errors="replace")
        done.stderr = done.stderr.decode(errors="replace")
        return done

    def __call__(self, script, stdin=b"", timeout=600):
        """The output of a command that must succeed, less the final newline."""
        done = self.run(script, stdin, timeout)
        if done.returncode:
            output = done.stdout + done.stderr
            raise RigError(f"In the VM, `{script}` exited {done.returncode}:\n{output}")
        return done.stdout.removesuffix("\n")

    def disconnect(self):
        subprocess.run(self.command("-O", "exit"), capture_output=True)

    def boot_id(self):
        """Empty while the guest does not answer."""
        return self.run(BOOT_ID).stdout.strip()

    def wait_for_boot(self, after=""):
        wait_until(lambda: self.boot_id() not in ("", after), "the VM to boot", timeout=600)

    def reboot(self):
        before = self(BOOT_ID)
        self.run("systemctl reboot")  # The connection may go before the exit status comes.
        self.wait_for_boot(after=before)
