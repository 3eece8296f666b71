"""Real torchrun agents, on one node and on several that are network namespaces."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from ranks import keepers, wait_until
from system import needs_root

SCRIPT = Path(__file__).with_name("counting.py")
FOREVER = 10**6
SNAPSHOTS = {"snapshot": {"every_steps": 1}, "save": {"every_steps": 10}, "keep": {"last": 2}}


class Cluster:
    def __init__(self, folder):
        self.folder, self.agents, self.namespaces = folder, [], []

    def events(self, *kinds):
        path = self.folder.parent / "events"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [event for event in map(json.loads, lines) if event[0].startswith(kinds)]

    def step(self):
        return max((event[1] for event in self.events("step")), default=0)

    def run_steps(self, count):
        target = self.step() + count
        wait_until(lambda: self.step() >= target, 70)

    def start(self, options, config, last_step=FOREVER, prefix=()):
        command = [
            *prefix,
            sys.executable,
            "-m",
            "torch.distributed.run",
            *options,
            SCRIPT,
            self.folder,
            json.dumps(config),
            str(last_step),
        ]
        with (self.folder.parent / f"agent-{len(self.agents)}.log").open("w") as log:
            self.agents.append(subprocess.Popen(command, stdout=log, stderr=log))
        return self.agents[-1]

    def add_nodes(self, count):
        """The bridge has a namespace of its own, so the machine's network is not touched."""

        def ip(namespace, arguments):
            subprocess.run(["ip", "-n", namespace, *arguments.split()], check=True)

        switch, *nodes = self.namespaces = [f"stillframe-{os.getpid()}-{i}" for i in range(count + 1)]
        for namespace in self.namespaces:
            subprocess.run(["ip", "netns", "add", namespace], check=True)
        ip(switch, "link add bridge0 up type bridge")
        for i, node in enumerate(nodes):
            ip(switch, f"link add port{i} up master bridge0 type veth peer name eth0 netns {node}")
            for arguments in (f"address add 10.77.0.{i + 1}/24 dev eth0", "link set eth0 up", "link set lo up"):
                ip(node, arguments)

    def start_nodes(self, nodes, config, last_step=FOREVER, wrap=lambda node: ()):
        options = [
            f"--nnodes={len(nodes)}",
            f"--master-addr=10.77.0.{nodes[0] + 1}",
            f"--master-port={29500 + len(self.agents)}",
        ]
        enter = ["ip", "netns", "exec"]
        return [
            self.start(
                [*options, f"--node-rank={i}"],
                config,
                last_step,
                [*enter, self.namespaces[node + 1], "env", "GLOO_SOCKET_IFNAME=eth0", *wrap(node)],
            )
            for i, node in enumerate(nodes)
        ]

    def lose(self, namespace):
        """Kills everything in it, the keeper too."""
        pids = subprocess.run(["ip", "netns", "pids", namespace], capture_output=True, text=True).stdout.split()
        for how in (signal.SIGSTOP, signal.SIGKILL):
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), how)

    def close(self):
        for agent in self.agents:
            agent.kill()
            agent.wait()
        for pid in {event[4] for event in self.events("")}:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for namespace in self.namespaces:
            self.lose(namespace)
            subprocess.run(["ip", "netns", "delete", namespace], check=True)


@pytest.fixture
def cluster(folder):
    with contextlib.closing(Cluster(folder)) as made:
        yield made


def test_preemption_saves_once_and_stops_with_loader_workers_alive(cluster):
    agent = cluster.start(["--standalone", "--nproc-per-node=2"], {"save": {"on_signals": ["SIGTERM"]}})
    cluster.run_steps(3)
    agent.terminate()
    agent.wait(25)
    stopped = [event[1] for event in cluster.events("stopped")]
    assert stopped == [cluster.step()] * 2
    assert [path.name for path in cluster.folder.glob("step-*")] == [f"step-{stopped[0]}"]
    assert keepers(cluster.folder) == []


def test_torchrun_restarts_a_killed_job_from_memory_and_loses_one_step_at_most(cluster, monkeypatch):
    # In the agent's store, gloo would find the addresses of the dead ranks.
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    cluster.start(
        ["--standalone", "--nproc-per-node=2", "--max-restarts=1"], SNAPSHOTS | {"save": {"on_signals": ["SIGTERM"]}}
    )
    cluster.run_steps(5)
    victim = next(event[4] for event in cluster.events("step") if event[2] == 1)
    os.kill(victim, signal.SIGKILL)
    wait_until(lambda: len(cluster.events("restored")) == 2, 70)
    reached = max(event[1] for event in cluster.events("step") if event[4] == victim)
    assert {tuple(event[:2]) for event in cluster.events("restored")} in [
        {("restored from memory", step)} for step in (reached, reached + 1)
    ]


@needs_root
def test_a_lost_node_and_restarts_on_fewer_and_more_nodes(cluster):
    def restart(nodes, last_step=FOREVER):
        seen = len(cluster.events("restored"))
        agents = cluster.start_nodes(nodes, SNAPSHOTS | {"save": {"every_steps": 1}}, last_step)
        wait_until(lambda: len(cluster.events("restored")) == seen + len(nodes), 70)
        (step,) = {event[1] for event in cluster.events("restored")[seen:]}
        return agents, step

    cluster.add_nodes(3)
    # A save at every step, so that one is under way when rank 0's node is lost with its lease.
    agents = cluster.start_nodes([0, 1, 2], SNAPSHOTS | {"save": {"every_steps": 1}})
    cluster.run_steps(4)
    assert len(keepers(cluster.folder)) == 3
    cluster.lose(cluster.namespaces[1])
    for agent in agents:
        agent.wait(60)
    reached = cluster.step()
    agents, step = restart([1, 2], reached + 3)
    assert reached - 2 <= step <= reached + 1
    assert [agent.wait(60) for agent in agents] == [0, 0]
    agents, step = restart([2, 0, 1], reached + 5)
    assert step == reached + 3
    assert [agent.wait(60) for agent in agents] == [0, 0, 0]
    assert keepers(cluster.folder) == []


@needs_root
def test_snapshots_on_two_nodes_are_committed_after_a_kill_and_a_second_job_is_refused(cluster):
    cluster.add_nodes(3)
    cluster.start_nodes([0, 1], {"snapshot": {"every_steps": 1}})
    cluster.run_steps(3)
    (intruder,) = cluster.start_nodes([2], {"snapshot": {"every_steps": 1}})
    assert intruder.wait(60) != 0
    assert "another job is using" in (cluster.folder.parent / "agent-2.log").read_text()
    for pid in {event[4] for event in cluster.events("step")}:
        os.kill(pid, signal.SIGKILL)
    reached = min(max(event[1] for event in cluster.events("step") if event[2] == rank) for rank in (0, 1))
    wait_until(lambda: any(int(path.name[5:]) >= reached for path in cluster.folder.glob("step-*")))


@needs_root
def test_a_folder_that_is_not_shared_is_reported_at_start_up(cluster):
    def own_disk(node):
        return ["sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', cluster.folder] if node else []

    cluster.folder.mkdir()
    cluster.add_nodes(2)
    for i, agent in enumerate(cluster.start_nodes([0, 1], SNAPSHOTS, wrap=own_disk)):
        assert agent.wait(60) != 0
        assert "is not the folder that rank 0 sees" in (cluster.folder.parent / f"agent-{i}.log").read_text()
