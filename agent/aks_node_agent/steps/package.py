"""Distribution packages. None is removed when a later payload no longer asks for it."""

from dataclasses import dataclass

from aks_node_agent.config.failure import ExitCode
from aks_node_agent.engine.retry import NETWORK, Retry
from aks_node_agent.engine.step import Change, Step
from aks_node_agent.host.machine import Host
from aks_node_agent.host.packages import packages_of


@dataclass(frozen=True, kw_only=True)
class _PackageStep(Step):
    code: ExitCode = ExitCode.PACKAGE_INSTALL
    retry: Retry = NETWORK


@dataclass(frozen=True)
class Package(_PackageStep):
    """Installed, in any version. Those that are missing come from the repositories, together."""

    names: tuple[str, ...]

    @property
    def key(self) -> str:
        return f"package:{','.join(self.names)}"

    def diff(self, host: Host) -> Change | None:
        packages = packages_of(host)
        if not (missing := [name for name in self.names if packages.version(name) is None]):
            return None
        return Change(f"install {', '.join(missing)}", lambda: packages.install(*missing))


@dataclass(frozen=True)
class PackageFiles(_PackageStep):
    """The packages in these files, at exactly their versions. Names end in .deb or .rpm."""

    name: str
    files: tuple[str, ...]

    @property
    def key(self) -> str:
        return f"package:{self.name}"

    def diff(self, host: Host) -> Change | None:
        packages = packages_of(host)

        def installed(file: str) -> bool:
            if not host.files.exists(file):  # In a preview, it is not downloaded yet.
                return False
            name, version = packages.describe(file)
            return packages.version(name) == version

        if not (missing := [file for file in self.files if not installed(file)]):
            return None
        return Change(f"install {self.name}", lambda: packages.install_files(*missing))
