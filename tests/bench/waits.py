"""Makes a FakeMachine's slow parts take time, and its units wait for each other as systemd's do."""

import threading
import time
from dataclasses import replace

from tests.support.fakes.systemd import started_by

DRIVER, DOWNLOAD = 100, 10
LOCALDNS, BOOTSTRAP = "localdns.service", "secure-tls-bootstrap.service"
FABRIC = "nvidia-fabricmanager.service"
UNIT_SECONDS = {LOCALDNS: 3, BOOTSTRAP: 10, FABRIC: 30}

# As the unit files of an AKS image and the agent's drop-ins have them.
_WANTS = {"kubelet.service": ("containerd.service", BOOTSTRAP)}
_AFTER = {
    "containerd.service": (LOCALDNS,),
    "kubelet.service": (LOCALDNS, "containerd.service", BOOTSTRAP),
}
_LONGEST_SLEEP = 12


class Waits:
    """Its clock skips what a wait has left after 12 s, by when the shorter ones have ended."""

    def __init__(self, machine):
        self._machine, self._skipped = machine, 0
        self._jobs, self._lock = {}, threading.RLock()
        self._systemctl, self._ctr = machine.programs["systemctl"], machine.programs["ctr"]
        machine.programs |= {"systemctl": self._queue_starts, "ctr": self._install_slowly}

    def now(self):
        return time.monotonic() + self._skipped

    def slow_download(self, content):
        def respond(request):
            self._wait(DOWNLOAD)
            request.reply(200, content)

        return respond

    def _wait(self, seconds):
        time.sleep(min(seconds, _LONGEST_SLEEP))
        self._skipped += max(0, seconds - _LONGEST_SLEEP)

    def _install_slowly(self, machine, command):
        if "/entrypoint.sh" in command.argv:
            self._wait(DRIVER)
        return self._ctr(machine, command)

    def _queue_starts(self, machine, command):
        if not (names := started_by(command.argv)):
            return self._systemctl(machine, command)
        if command.argv[1] == "enable":
            self._systemctl(machine, replace(command, argv=("systemctl", "enable", *names)))
        with self._lock:
            jobs = [self._queue(name, command) for name in names]
        for job in jobs * ("--no-block" not in command.argv):
            job.join()
        return None

    def _queue(self, name, command):
        for wanted in _WANTS.get(name, ()):
            self._queue(wanted, command)
        if name not in self._jobs:
            self._machine.units[name].queued = True
            self._jobs[name] = threading.Thread(target=self._start, args=(name, command))
            self._jobs[name].start()
        return self._jobs[name]

    def _start(self, name, command):
        with self._lock:
            earlier = [self._jobs[it] for it in _AFTER.get(name, ()) if it in self._jobs]
        for job in earlier:
            job.join()
        self._wait(UNIT_SECONDS.get(name, 0))
        self._systemctl(self._machine, replace(command, argv=("systemctl", "start", name)))
