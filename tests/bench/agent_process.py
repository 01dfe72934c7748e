"""Runs a release's command line on the benchmark's FakeMachine: agent_process.py SETUP ARGUMENT...

It imports nothing of the tests, and only names that every release has. Each program costs the start
of a real, harmless one, and gets its answer from the stand-in in the benchmark's process.
"""

import dataclasses
import functools
import json
import socket
import sys
from pathlib import Path

setup = json.loads(sys.argv.pop(1))
sys.path.insert(0, setup["source"])

from aks_node_agent import cli  # noqa: E402
from aks_node_agent.config.settings import Settings  # noqa: E402
from aks_node_agent.host import commands  # noqa: E402
from aks_node_agent.host.machine import Host  # noqa: E402
from aks_node_agent.host.udev import PciDevice  # noqa: E402


def run(command):
    if command.argv[0] == "openssl":
        return commands.run_process(command)
    harmless = ("systemctl", "--version") if command.argv[0] == "systemctl" else ("true",)
    result = commands.run_process(dataclasses.replace(command, argv=harmless))
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(setup["programs"])
        connection.sendall(json.dumps([command.argv, command.stdin]).encode() + b"\n")
        answer = json.loads(connection.makefile().read())
    if answer is None:
        raise commands.ProgramMissing(command.argv[0])
    return type(result)(*answer)


def resolve(name, port, *more, usual=socket.getaddrinfo, **options):
    if f"{name}:{port}" not in setup["routes"]:
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
    return usual("127.0.0.1", setup["routes"][f"{name}:{port}"], *more, **options)


socket.getaddrinfo = resolve
host = Host(
    Path(setup["root"]),
    Settings(imds_url=setup["imds"]),
    run,
    pci_devices=lambda: tuple(PciDevice(*device) for device in setup["pci"]),
    environment=setup["environment"],
)
cli.invoke = functools.partial(cli.invoke, host=host)
cli.main()
