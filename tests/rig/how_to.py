"""Follows a how-to page: runs the commands of its `console` blocks, and compares their output.

Each shown line must be printed, in that order. Times and spacing may differ, and `...` stands
for anything.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.rig.cluster import kubernetes_programs
from tests.rig.rig import RUN_DIRECTORY
from tests.rig.support import CHECKOUT

_COMMAND = re.compile(r"^(you\$|node#) (.*)\n((?:(?!you\$ |node# ).*\n)*)", re.MULTILINE)


def on_workstation(command, home):
    """Run a shell command with the agent and the rig's kubectl on the path."""
    environment = {
        "PATH": f"{Path(sys.executable).parent}:{kubernetes_programs()}:{os.defpath}",
        "HOME": str(home),
        "KUBECONFIG": str(RUN_DIRECTORY / "kubeconfig"),
    }
    options = {"env": environment, "cwd": home, "capture_output": True, "text": True}
    return subprocess.run(("bash", "-c", command), check=False, **options)


class Page:
    def __init__(self, name, node, home):
        self._text = (CHECKOUT / f"docs/how-to/{name}.md").read_text()
        self._blocks, self._node, self._home = self.blocks("console"), node, home
        self._unseen = []

    def blocks(self, language):
        return re.findall(rf"```{language}\n(.*?)```", self._text, re.DOTALL)

    def follow(self, count=1):
        """Run the next blocks. A command must succeed, unless its output shows a failed check."""
        for _ in range(count):
            for prompt, command, shown in _COMMAND.findall(self._blocks.pop(0)):
                script = f"exec 2>&1; {command}"
                is_local = prompt == "you$"
                done = (
                    on_workstation(script, self._home) if is_local else self._node.ssh.run(script)
                )
                print(f"{prompt} {command}\n{done.stdout.rstrip()}")
                self._unseen += [f"{command}: {line}" for line in _unseen(shown, done.stdout)]
                if done.returncode and not re.search(r"(?m)^failed ", shown):
                    self._unseen.append(f"{command}: exit code 0")

    def finish(self):
        self.follow(len(self._blocks))
        assert not self._unseen, "\n".join(["Shown, and not seen:", *self._unseen])


def _unseen(shown, output):
    lines, position = list(map(_loosely, output.splitlines())), 0
    for line in filter(str.strip, shown.splitlines()):
        pattern = ".*".join(map(re.escape, _loosely(line).split("...")))
        matches = (i for i in range(position, len(lines)) if re.fullmatch(pattern, lines[i]))
        if (found := next(matches, None)) is None:
            yield line
        elif line.strip() != "...":
            position = found + 1


def _loosely(line):
    """Times and ages differ from run to run."""
    return " ".join(re.sub(r"\b(\d+\.\d+ s|(\d+[ms])+)\b", "TIME", line).split())
