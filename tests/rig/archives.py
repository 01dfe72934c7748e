"""Tar files made in memory: files for the guest, and container images."""

import hashlib
import io
import json
import tarfile
import time
from pathlib import Path

from tests.rig.cache import files_under


def tar(files):
    """An archive of {path: content}. Content is text, bytes, or the Path of a file to read.

    Programs and scripts become executable.
    """
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name.lstrip("/"))
            data = content.read_bytes() if isinstance(content, Path) else as_bytes(content)
            member.size, member.mtime = len(data), int(time.time())
            member.mode = 0o755 if data.startswith((b"#!", b"\x7fELF")) else 0o644
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def as_bytes(content):
    return content.encode() if isinstance(content, str) else content


def tree(directory, under=""):
    """The files of a directory, in the form that `tar` takes."""
    return {f"{under}/{file.relative_to(directory)}": file for file in files_under(directory)}


def container_images(images):
    """An archive for `ctr images import`, of {reference: (files, default command)}."""
    members, manifest = {}, []
    for reference, (files, command) in images.items():
        layer = tar(files)
        digest = hashlib.sha256(layer).hexdigest()
        config = {
            "architecture": "amd64",
            "os": "linux",
            "config": {"Cmd": command, "Env": ["PATH=/bin"], "Labels": {"name": reference}},
            "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
        }
        config_name = f"config-{len(manifest)}.json"
        members |= {f"{digest}.tar": layer, config_name: json.dumps(config)}
        manifest.append(
            {"Config": config_name, "RepoTags": [reference], "Layers": [f"{digest}.tar"]}
        )
    return tar(members | {"manifest.json": json.dumps(manifest)})
