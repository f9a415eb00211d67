"""Two hosts whose names resolve to loopback: network namespaces of the test's own, joined by a virtual cable."""

import ctypes
import multiprocessing
import os
import shutil
import subprocess
from datetime import timedelta

import pytest
import pytorch_lightning as pl
from torch.utils.data import DataLoader

from lightning_data import Trainer
from tests.kit import QUIET, Ids, Recorder, assert_once, note, notes, seen, wait_for

NEW_NETWORK = 0x40000000
needs_namespaces = pytest.mark.skipif(
    not shutil.which("ip") or subprocess.run("unshare --net true", shell=True, capture_output=True).returncode != 0,
    reason="needs iproute2, and the right to make network namespaces",
)


class FindsItsInterface(pl.strategies.DDPStrategy):
    """Its own group needs no help from the user, as with NCCL."""

    def setup_distributed(self):
        given = os.environ.pop("GLOO_SOCKET_IFNAME", None)
        os.environ["GLOO_SOCKET_IFNAME"] = f"cable{os.environ['NODE_RANK']}"
        super().setup_distributed()
        del os.environ["GLOO_SOCKET_IFNAME"]
        os.environ.update({"GLOO_SOCKET_IFNAME": given} if given else {})


def train_on_two_hosts(master=("10.99.0.1", "10.99.0.1"), interfaces=(None, None)):
    def host(number):
        assert ctypes.CDLL(None).unshare(NEW_NETWORK) == 0
        made.wait(20), linked.wait(20)
        for command in ("link set lo up", f"addr add 10.99.0.{number + 1}/24 dev cable{number}"):
            subprocess.run(["ip", *command.split()], check=True)
        subprocess.run(["ip", "link", "set", f"cable{number}", "up"], check=True)
        up.wait(20)
        del os.environ["GLOO_SOCKET_IFNAME"]
        os.environ.update({"GLOO_SOCKET_IFNAME": interfaces[number]} if interfaces[number] else {})
        os.environ.update(NODE_RANK=str(number), LOCAL_RANK="0", MASTER_ADDR=master[number], MASTER_PORT="23222")
        strategy = FindsItsInterface(timeout=timedelta(seconds=60))
        try:
            Trainer(devices=1, num_nodes=2, strategy=strategy, **QUIET).fit(Recorder(), DataLoader(Ids(8), 2))
        except ConnectionError as error:
            note("errors", text=str(error))
        note("left", interface=os.environ.get("GLOO_SOCKET_IFNAME"))

    context = multiprocessing.get_context("fork")
    made, linked, up = context.Barrier(3), context.Event(), context.Barrier(2)
    hosts = [context.Process(target=host, args=(number,)) for number in (0, 1)]
    for each in hosts:
        each.start()
    made.wait(20)
    cable = f"link add cable0 netns {hosts[0].pid} type veth peer name cable1 netns {hosts[1].pid}"
    subprocess.run(["ip", *cable.split()], check=True)
    linked.set()
    assert wait_for(hosts) == [0, 0]


@needs_namespaces
@pytest.mark.parametrize("on_the_master", ["10.99.0.1", "localhost"])
def test_they_train_without_being_told_an_interface(on_the_master):
    train_on_two_hosts(master=(on_the_master, "10.99.0.1"))
    assert_once(seen(), range(8))
    assert notes("left") == [{"interface": None}] * 2


@needs_namespaces
@pytest.mark.parametrize(
    ("interfaces", "finding"),
    [(("lo", "lo"), "rank 0 cannot reach rank 1"), ((None, "ib9"), "rank 1 cannot listen on the interface 'ib9'")],
)
def test_a_failure_to_connect_is_an_error_on_both_that_names_the_cure(interfaces, finding):
    train_on_two_hosts(interfaces=interfaces)
    errors = [each["text"] for each in notes("errors")]
    assert len(errors) == 2 and all(finding in text and "set `GLOO_SOCKET_IFNAME`" in text for text in errors)
