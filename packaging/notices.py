"""Writes the copyright file and a CycloneDX bill of materials, and prints the licences in all.

Usage: notices.py PACKAGE_ROOT
"""

import json
import re
import sys
from importlib.metadata import PathDistribution
from pathlib import Path

from aks_node_agent import __version__

NAME = "aks-node-agent"
PRIVATE = f"usr/lib/{NAME}"
# For the wheels whose metadata has no SPDX expression. A new one fails the build until it is here.
LICENCES = {
    "cattrs": "MIT",
    "exceptiongroup": "MIT AND PSF-2.0",
    "nvidia-ml-py": "BSD-3-Clause",
    "pydbus": "LGPL-2.1-or-later",
    "tomli-w": "MIT",
}
# For the wheels that hold no licence file.
TEXTS = {"nvidia-ml-py": "pynvml.py", "pydbus": "pyudev-*.dist-info/licenses/COPYING"}


def libraries(private):
    """Each bundled library's name, version, licence, and the files that hold the licence's text."""
    for folder in sorted(private.glob("*.dist-info")):
        metadata = PathDistribution(folder).metadata
        name = re.sub("[_.]", "-", metadata["Name"].lower())
        texts = [*folder.glob("licenses/*"), *folder.glob("LICENSE*")] or private.glob(TEXTS[name])
        licence = metadata.get("License-Expression") or LICENCES[name]
        yield name, metadata["Version"], licence, sorted(texts)


def component(kind, name, version, licence):
    licenses = [{"expression": licence}]
    return {"type": kind, "bom-ref": name, "name": name, "version": version, "licenses": licenses}


def bill_of_materials(bundled):
    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.5",
        "version": 1,
        "metadata": {"component": component("application", NAME, __version__, "MIT")},
        "components": [
            component("library", name, version, licence) | {"purl": f"pkg:pypi/{name}@{version}"}
            for name, version, licence, _ in bundled
        ],
        "dependencies": [{"ref": NAME, "dependsOn": [name for name, *_ in bundled]}],
    }


def copyright_file(root, bundled):
    lines = [Path(__file__).parents[1].joinpath("LICENSE").read_text()]
    lines.append(f"/{PRIVATE} also holds these libraries, unchanged, under their own licences.\n")
    for name, version, licence, texts in bundled:
        lines.append(f"{name} {version}: {licence}")
        lines.extend(f"    /{text.relative_to(root)}" for text in texts)
    lines.append(
        "\nDebian and Ubuntu also keep Apache-2.0 and LGPL-2.1 in /usr/share/common-licenses.\n"
    )
    return "\n".join(lines)


if __name__ == "__main__":
    root = Path(sys.argv[1])
    bundled = list(libraries(root / PRIVATE))
    documents = root / "usr/share/doc" / NAME
    documents.mkdir(parents=True)
    (documents / "copyright").write_text(copyright_file(root, bundled))
    (documents / "sbom.cdx.json").write_text(
        json.dumps(bill_of_materials(bundled), indent=2) + "\n"
    )
    terms = {term for _, _, licence, _ in bundled for term in licence.split(" AND ")} | {"MIT"}
    print(" AND ".join(f"({term})" if " " in term else term for term in sorted(terms)))
