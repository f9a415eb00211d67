"""Reads the memory and cores that this process's control groups leave it.

SLURM and Kubernetes limit a group above its own.

Only memory that the kernel cannot reclaim counts as used. Libraries such as proclimits also count the active page
cache, which a factory fills as it reads its files, so they would refuse data that fits.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class _Version(NamedTuple):
    controller: str  # as `/proc/self/cgroup` names it
    limit: str  # a file
    used: tuple[str, ...] = ()  # keys of `memory.stat`


_BY_FILE_SYSTEM = {
    "cgroup": _Version("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
    "cgroup2": _Version("", "memory.max", ("anon", "shmem")),
}
_CPU = {"cgroup": _Version("cpu", "cpu.cfs_quota_us"), "cgroup2": _Version("", "cpu.max")}


def room_in_cgroups(process: Path = Path("/proc/self")) -> list[int]:
    """Returns the free bytes under each limit that can be read."""
    rooms = []
    with suppress(OSError, ValueError):  # a sandbox may hide these files
        for folder, version in _groups(process, _BY_FILE_SYSTEM):
            with suppress(OSError, ValueError):  # the group has no memory controller, or its limit reads "max"
                rooms.append(_room(folder, version))
    return rooms


def cores_in_cgroups(process: Path = Path("/proc/self")) -> list[float]:
    """Returns the cores' worth of time under each quota that can be read."""
    quotas = []
    with suppress(OSError, ValueError):
        for folder, version in _groups(process, _CPU):
            with suppress(OSError, ValueError):  # the group has no such controller, or its quota reads "max"
                files = (version.limit, "cpu.cfs_period_us") if version.controller else (version.limit,)
                quota, period = (int(word) for file in files for word in (folder / file).read_text().split())
                if quota > 0:
                    quotas.append(quota / period)
    return quotas


def _room(folder: Path, version: _Version) -> int:
    limit = int((folder / version.limit).read_text())
    stat = {key: int(value) for key, value in map(str.split, _lines(folder / "memory.stat"))}
    limit = min(limit, stat.get("hierarchical_memory_limit", limit))  # v1 also tells of groups outside the mount
    return max(limit - sum(stat.get(key, 0) for key in version.used), 0)


def _groups(process: Path, versions: dict[str, _Version]) -> Iterator[tuple[Path, _Version]]:
    """Yields the folders of the process's own groups, and those above them as far as they are mounted."""
    memberships = (line.split(":", 2) for line in _lines(process / "cgroup"))
    own = {name: PurePosixPath(path) for _, names, path in memberships for name in names.split(",")}
    for line in _lines(process / "mountinfo"):
        mount, _, source = line.partition(" - ")
        version = versions.get(source.partition(" ")[0])
        if version is None or version.controller not in own:
            continue
        root, point = map(_unescaped, mount.split(" ")[3:5])
        path = own[version.controller]
        if path.is_relative_to(root) and ".." not in (below := path.relative_to(root)).parts:
            yield from ((Path(point, level), version) for level in (below, *below.parents))


def _lines(file: Path) -> list[str]:
    return file.read_text(errors="surrogateescape").splitlines()


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)
