"""Real Redis servers that fail over: a cluster of three shards, and a primary that three Sentinels watch."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from support.checks import require, wait_until
from support.fakes.distance import distant
from support.ports import free_port
from support.redis import Redis, running_redis

PASSWORD = "hunter2"
SLOTS = 16384
# How long a primary is silent before it is replaced.
TIMEOUT_MS = 1500
REPLICATING = ("--masterauth", PASSWORD, "--repl-diskless-sync-delay", "0")


class Group(ABC):
    url: str
    database = 0

    def __init__(self, stack: ExitStack, delay: float) -> None:
        self.servers: list[Redis] = []
        self.ports: dict[Redis, int] = {}
        """Where others call each."""
        self._stack, self._delay = stack, delay

    def _start(self, announce: str, *options: str) -> Redis:
        port = free_port()
        seen = self._stack.enter_context(distant(port, self._delay)).port if self._delay else port
        line = (*REPLICATING, announce, str(seen), *options)
        server = self._stack.enter_context(running_redis(*line, port=port, password=PASSWORD))
        self.servers.append(server)
        self.ports[server] = seen
        return server

    def primaries(self) -> list[Redis]:
        return [it for it in self.servers if it.command("role").startswith("master")]

    def wait_until_replicated(self) -> None:
        def count() -> int:
            return sum("master_link_status:up" in it.command("info", "replication") for it in self.servers)

        wait_until(lambda: count() == len(self.servers) // 2, "every replica to catch up")

    def kill_a_primary(self) -> Redis:
        """At first it is the one that the URL names."""
        victim = self.primaries()[0]
        victim.kill()
        return victim

    def replace(self, victim: Redis) -> None:
        """Brings it back once its replica has taken its place."""
        wait_until(lambda: len(self.primaries()) == len(self.servers) // 2, "a replica to be promoted")
        self._bring_back(victim)
        self.wait_until_replicated()

    @abstractmethod
    def _bring_back(self, server: Redis) -> None: ...

    def peak_memory(self) -> float:
        return sum(it.peak_memory() for it in self.primaries())


class Cluster(Group):
    def __init__(self, stack: ExitStack, delay: float) -> None:
        super().__init__(stack, delay)
        buses = [free_port() for _ in range(6)]
        options = ("--cluster-enabled", "yes", "--cluster-node-timeout", str(TIMEOUT_MS), "--cluster-port")
        first, *rest = (self._start("--cluster-announce-port", *options, str(bus)) for bus in buses)
        for at, server in enumerate(self.servers[:3]):
            server.command("cluster", "set-config-epoch", at + 1)
            server.command("cluster", "addslotsrange", at * SLOTS // 3, (at + 1) * SLOTS // 3 - 1)
        for server in rest:
            server.command("cluster", "meet", "127.0.0.1", self.ports[first], buses[0])
        for primary, replica in zip(self.servers[:3], self.servers[3:], strict=True):
            self._replicate(primary, replica)
        self.wait_until_replicated()
        self._wait_until_all_agree()
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.ports[first]}"

    @staticmethod
    def _replicate(primary: Redis, replica: Redis) -> None:
        name = primary.command("cluster", "myid")
        wait_until(lambda: replica.command("cluster", "replicate", name) == "OK", "the nodes to meet")

    def _wait_until_all_agree(self) -> None:
        def is_settled(server: Redis) -> bool:
            nodes = server.command("cluster", "nodes")
            is_whole = nodes.count("slave") == 3 and "fail" not in nodes
            return is_whole and "cluster_state:ok" in server.command("cluster", "info")

        wait_until(lambda: all(map(is_settled, self.servers)), "the cluster to settle")

    def _bring_back(self, server: Redis) -> None:
        server.start()
        self._wait_until_all_agree()


class Sentinels(Group):
    database = 2

    def __init__(self, stack: ExitStack, delay: float) -> None:
        super().__init__(stack, delay)
        primary, replica = (self._start("--replica-announce-port") for _ in range(2))
        replica.command("replicaof", "127.0.0.1", self.ports[primary])
        self.wait_until_replicated()
        self.sentinels = [stack.enter_context(running_redis("--sentinel")) for _ in range(3)]
        settings = ("auth-pass", PASSWORD, "down-after-milliseconds", TIMEOUT_MS, "failover-timeout", 2 * TIMEOUT_MS)
        for sentinel in self.sentinels:
            sentinel.command("sentinel", "monitor", "main", "127.0.0.1", self.ports[primary], 2)
            require(sentinel.command("sentinel", "set", "main", *settings) == "OK", "a Sentinel was not set up")
        self._wait_until_all_agree()
        hosts = ",".join(f"127.0.0.1:{it.port}" for it in self.sentinels)
        self.url = f"redis+sentinel://:{PASSWORD}@{hosts}/main/{self.database}"

    def _wait_until_all_agree(self) -> None:
        def is_settled(sentinel: Redis) -> bool:
            replicas = sentinel.command("sentinel", "replicas", "main")
            is_ready = "flags\nslave\n" in replicas and "master-link-status\nok" in replicas
            return is_ready and "num-other-sentinels\n2" in sentinel.command("sentinel", "master", "main")

        wait_until(lambda: all(map(is_settled, self.sentinels)), "the Sentinels to settle")

    def _bring_back(self, server: Redis) -> None:
        (primary,) = self.primaries()
        server.start()
        server.command("replicaof", "127.0.0.1", self.ports[primary])
        self._wait_until_all_agree()


GROUPS: dict[str, type[Cluster] | type[Sentinels]] = {"cluster": Cluster, "sentinel": Sentinels}


@contextmanager
def running_group(kind: str, delay: float = 0) -> Iterator[Group]:
    """`delay` is added to each round trip of a client, in seconds."""
    with ExitStack() as stack:
        yield GROUPS[kind](stack, delay)
