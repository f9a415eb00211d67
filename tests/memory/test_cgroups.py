"""Memory limits, in folder trees laid out as the kernel's are."""

from functools import partial
from pathlib import Path

import pytest
import torch

from lightning_data import share
from lightning_data.memory import segment
from lightning_data.memory.cgroups import cores_in_cgroups, room_in_cgroups

MIB = 2**20
CACHE = 900 * MIB
NO_LIMIT = 2**63 - 4096  # as v1 writes it


def write(folder, files):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        Path(folder, name).write_text(f"{text}\n")


def v1(folder, limit=None, anon=0, shmem=0, above=None):
    limit = limit * MIB if limit else NO_LIMIT
    stat = f"rss 0\nshmem 0\ntotal_rss {anon * MIB}\ntotal_shmem {shmem * MIB}\ntotal_active_file {CACHE}"
    stat += f"\nhierarchical_memory_limit {above * MIB if above else limit}"
    write(folder, {"memory.limit_in_bytes": limit, "memory.stat": stat})


def v2(folder, limit=None, anon=0, shmem=0):
    stat = f"anon {anon * MIB}\nshmem {shmem * MIB}\nactive_file {CACHE}"
    write(folder, {"memory.max": limit * MIB if limit else "max", "memory.stat": stat})


def process(groups, *mounts):
    """Each mount is a file system, the group at its top, and its folder."""
    lines = ["22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw"]
    for kind, root, folder in mounts:
        point = str(Path(folder).resolve()).replace(" ", r"\040")
        lines.append(f"30 22 0:26 {root} {point} rw,nosuid shared:4 - {kind} {kind} rw")
    write("self", {"cgroup": groups, "mountinfo": "\n".join(lines)})
    return Path("self")


def room(*layout):
    return min(room_in_cgroups(process(*layout))) / MIB


both_versions = pytest.mark.parametrize(
    ("group", "kind", "line"), [(v1, "cgroup", "4:hugetlb,memory:"), (v2, "cgroup2", "0::")], ids=["v1", "v2"]
)


@both_versions
def test_a_jobs_limit_holds_for_its_tasks_and_the_page_cache_counts_as_free(group, kind, line):
    group("my groups/slurm/job", 1000, anon=300, shmem=100)
    group("my groups/slurm/job/step/task", anon=50)
    group("my groups/slurm/another_job", 10)
    assert room(f"{line}/slurm/job/step/task", (kind, "/", "my groups")) == 600


@both_versions
@pytest.mark.parametrize(("in_pod", "free"), [(200, 400), (900, 100), (1001, 0)])
def test_the_level_with_the_least_room_counts(group, kind, line, in_pod, free):
    group("groups/pod", 1000, anon=in_pod)
    group("groups/pod/cri:container", 500, anon=100)
    assert room(f"{line}/pod/cri:container", (kind, "/", "groups")) == free


@both_versions
@pytest.mark.parametrize("top", ["", "/docker/abc"], ids=["own namespace", "the host's namespace"])
def test_a_container_sees_its_own_group_at_the_top(group, kind, line, top):
    group("groups", 500, anon=100)
    group("other", 10)
    mounts = (kind, "/docker/other", "other"), (kind, top or "/", "groups")
    assert room(f"{line}{top or '/'}", *mounts) == 400
    group("groups/inner", 200)
    assert room(f"{line}{top}/inner", *mounts) == 200


def test_v1_tells_of_a_limit_above_the_container():
    v1("groups", anon=100, above=500)
    assert room("4:memory:/pod/container", ("cgroup", "/pod/container", "groups")) == 400


def test_both_versions_may_be_mounted():
    v1("memory/job", 500)
    write("cpu/job", {"cpu.shares": 1024})
    write("unified/session", {"cgroup.procs": 1})
    mounts = [("cgroup", "/", "cpu"), ("cgroup2", "/", "unified"), ("cgroup", "/", "memory")]
    assert room("4:memory:/job\n1:cpu:/\n0::/session", *mounts) == 500


def test_what_cannot_be_read_or_does_not_apply_is_no_limit():
    assert room_in_cgroups(Path("missing")) == []
    v2("groups", 500)
    for groups in ("", "nonsense", "1:cpu:/", "0::/../outside"):
        assert room_in_cgroups(process(groups, ("cgroup2", "/", "groups"))) == []


def test_share_refuses_what_would_get_the_job_killed(monkeypatch):
    v2("groups/job", 100, anon=96)
    v2("groups/job/task")
    monkeypatch.setattr(
        segment, "room_in_cgroups", partial(room_in_cgroups, process("0::/job/task", ("cgroup2", "/", "groups")))
    )
    assert len(share(torch.zeros, 2**18)) == 2**18
    with pytest.raises(MemoryError, match="8 MiB more are needed and 4 MiB are free"):
        share(torch.zeros, 2**21)


def test_quotas_of_cores_are_read_from_each_group_that_has_one():
    write("two/job/task", {"cpu.max": "max 100000"})
    write("two/job", {"cpu.max": "250000 100000"})
    assert cores_in_cgroups(process("0::/job/task", ("cgroup2", "/", "two"))) == [2.5]
    write("one/job", {"cpu.cfs_quota_us": 150000, "cpu.cfs_period_us": 50000})
    write("one", {"cpu.cfs_quota_us": -1, "cpu.cfs_period_us": 100000})
    assert cores_in_cgroups(process("2:cpu,cpuacct:/job", ("cgroup", "/", "one"))) == [3]
