"""A simulated libnvidia-ml.so.1 for the real pynvml to load. simctl.py controls it."""

import subprocess
from pathlib import Path

SOURCES = Path(__file__).parent


def build(directory: Path) -> Path:
    """Compile the library into `directory` and return its path."""
    library = Path(directory) / "libnvidia-ml.so.1"
    library.parent.mkdir(parents=True, exist_ok=True)
    options = ["-shared", "-fPIC", "-pthread", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-Werror"]
    sources = sorted(SOURCES.glob("*.c"))
    subprocess.run(
        ["gcc", *options, f"-Wl,-soname,{library.name}", "-o", library, *sources], check=True
    )
    return library
