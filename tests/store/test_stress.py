"""A Redis that is far, slow, sharded, failing over, or not allowed to do its job."""

import base64
import json
import subprocess
import time
from itertools import islice

import pytest

from support import ROOT, Front, Json, Serve, Server, wait_until
from support.fakes.distance import distant
from support.needs import tool
from support.readers import RESPONSES, asking, assert_whole, essence, events_of, rest_of, uncut, wait_for_end
from support.redis import running_redis
from support.redis_groups import GROUPS, running_group
from support.steering import frozen

ONE_SHARD = ("--cluster-enabled", "yes", "--cluster-port")


def create(server: Server, body: Json) -> Json:
    return server.ask("POST", RESPONSES, body)


def test_a_distant_store_takes_many_tokens_in_each_write(serve: Serve, front: Front, sim: Server) -> None:
    with running_redis() as redis, distant(redis.port, 0.2) as far:
        gateway, body = front(serve(), store=f"redis://127.0.0.1:{far.port}"), asking(1000, stream=True)
        assert essence(assert_whole(list(events_of(gateway.send(RESPONSES, body))))) == uncut(sim, body)
        assert gateway.metric("lastword_store_write_seconds_count") < 100


@pytest.mark.busy
def test_a_slow_store_takes_no_lease_from_a_living_holder(serve: Serve, front: Front) -> None:
    with running_redis() as redis, distant(redis.port) as far:
        pod = serve(devices="sim:1s", max_num_seqs=1000)
        first, second = (front(pod, store=f"redis://127.0.0.1:{far.port}") for _ in range(2))
        for _ in range(700):
            create(first, asking(100, background=True))
        far.seconds = 0.8
        time.sleep(6)
        assert [it.metric("lastword_responses_held") for it in (first, second)] == [700, 0]
        assert [it.metric("lastword_responses_taken_over_total") for it in (first, second)] == [0, 0]


def test_a_connection_that_redis_has_closed_costs_no_request(serve: Serve) -> None:
    with running_redis() as redis:
        server = serve(store=redis.url)
        path = f"{RESPONSES}/{create(server, asking(2))['id']}"
        for method, target, body in [("POST", RESPONSES, asking(2, background=True)), ("GET", path, None)] * 8:
            redis.command("client", "kill", "type", "normal")
            server.ask(method, target, body)
        assert server.logs("Store unavailable") == []


@pytest.mark.slow
def test_a_response_that_was_refused_does_not_run(serve: Serve, front: Front) -> None:
    with running_redis() as redis, distant(redis.port) as far:
        pod = serve(devices="sim:10ms")
        pod.ask("POST", "/v1/drain", admin=True)
        gateway = front(pod.api, store=f"redis://127.0.0.1:{far.port}")
        call = gateway.send(RESPONSES, asking(3000, background=True))
        # It has passed its check of the store. Its write will arrive, and the answer to that will be too late.
        gateway.wait_for_status(held=1)
        gateway.wait_for_metric("lastword_store_up", 1)

        def hashes_written() -> int:
            return int(redis.command("info", "commandstats").split("cmdstat_hset:calls=")[1].split(",")[0])

        wait_until(lambda: redis.command("dbsize") == "0", "the store's own trial to end")
        before, far.seconds = hashes_written(), 3
        pod.ask("DELETE", "/v1/drain", admin=True)
        assert call.reply().json()["error"]["code"] == "store_unavailable"
        far.seconds = 0
        wait_until(lambda: hashes_written() > before and redis.command("dbsize") == "0", "the write to come and go")
        gateway.wait_for_metric("lastword_store_up", 1)
        time.sleep(5)
        assert (gateway.metric("lastword_responses_taken_over_total"), pod.status()["in_flight"]) == (0, 0)


@pytest.mark.parametrize("refused", ["@scripting", "rename", "zrangebyscore"])
def test_a_store_that_refuses_a_command_is_down_until_it_allows_it(serve: Serve, refused: str) -> None:
    with running_redis() as redis:
        redis.command(
            "acl", "setuser", "app", "on", ">pw", "~lastword:*", "+@all", "-@admin", "-cluster", f"-{refused}"
        )
        server = serve(store=f"redis://app:pw@127.0.0.1:{redis.port}")
        assert "can't run" in (cause := server.wait_for_log("Store unavailable")["cause"]) or "permission" in cause
        wait_until(lambda: server.request("POST", RESPONSES, asking(2)).status == 503, "a refusal")
        redis.command("acl", "setuser", "app", f"+{refused}")
        server.wait_for_log("Store available")
        assert create(server, asking(2))["status"] == "incomplete"


@pytest.mark.slow
@pytest.mark.parametrize("kind", GROUPS)
def test_responses_go_on_through_a_failover_and_then_a_kill(serve: Serve, front: Front, sim: Server, kind: str) -> None:
    with running_group(kind) as store:
        pod = serve(devices="sim:50ms")
        first, second = (front(pod, store=store.url) for _ in range(2))
        body, done = asking(400, stream=True, background=True), [create(first, asking(2)) for _ in range(20)]
        streams = [events_of(first.send(RESPONSES, body)) for _ in range(20)]
        had = [list(islice(stream, 5)) for stream in streams]
        # Between two steps, since a write that no replica has yet is lost with its primary.
        with frozen(pod):
            time.sleep(0.3)
            victim = store.kill_a_primary()
        store.replace(victim)
        first.process.kill()
        wait_until(lambda: second.metric("lastword_responses_taken_over_total") >= 20, "every takeover")
        for events in had:
            assert essence(assert_whole(events + list(rest_of(second, events)))) == uncut(sim, body)
        assert [second.ask("GET", f"{RESPONSES}/{it['id']}") for it in done] == done
        assert second.ask("DELETE", f"{RESPONSES}/{done[0]['id']}")["deleted"]


def test_what_the_last_release_stored_in_a_cluster_of_one_shard_opens(serve: Serve, vacant: int) -> None:
    sample = json.loads((ROOT / "tests/stored/lwr1.json").read_text())
    with running_redis(*ONE_SHARD, str(vacant)) as redis:
        redis.command("cluster", "addslotsrange", 0, 16383)
        wait_until(lambda: "cluster_state:ok" in redis.command("cluster", "info"), "the cluster")
        for *words, value in sample["redis"]:
            line = [tool("redis-cli"), "-p", str(redis.port), "-x", *words]
            subprocess.run(line, input=base64.b64decode(value), check=True, capture_output=True)
        server, key = serve(store=redis.url), {"Authorization": f"Bearer {sample['api_key']}"}
        for stored in sample["responses"]:
            response = stored["events"][-1]["response"]
            listed = server.request("GET", f"{RESPONSES}/{response['id']}/input_items", headers=key)
            assert listed.json() == stored["input_items"]
            assert wait_for_end(server, response, key)["output"] == response["output"]


@pytest.mark.slow
def test_a_response_goes_on_though_the_write_that_confirms_it_is_lost(serve: Serve, front: Front) -> None:
    """As in a failover. Its gateway dies before it can say so again, and no client asks for it."""
    with running_redis() as redis, distant(redis.port, 0.4) as far:
        pod = serve(devices="sim:10ms")
        first = front(pod, store=f"redis://127.0.0.1:{far.port}")
        first.send(RESPONSES, asking(3000, background=True))
        wait_until(lambda: redis.command("zcard", "lastword:background") == "1", "the first write")
        first.process.kill()
        (key,) = redis.command("zrange", "lastword:background", 0, -1).split()
        assert int(redis.command("zscore", "lastword:background", key)) > int(
            redis.command("hget", f"lastword:{key}", "lease")
        )
        second = front(pod, store=redis.url)
        wait_until(lambda: second.metric("lastword_responses_taken_over_total") == 1, "the takeover", 60)
