"""A Redis that is down, full, slow or restarted; how it is reached; and what is stored in it."""

import base64
import json
import signal
import subprocess
import time
from itertools import islice
from pathlib import Path

import pytest

from support import ROOT, Json, Serve, Server, run, wait_until
from support.needs import tool
from support.readers import (
    CHAT,
    MESSAGES,
    RESPONSES,
    asking,
    assert_whole,
    essence,
    events_of,
    rest_of,
    uncut,
    wait_for_end,
)
from support.redis import running_redis

HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}


def code_of(server: Server, method: str, path: str = RESPONSES, **fields: object) -> tuple[int, str | None]:
    reply = server.request(method, path, asking(2, **fields) if method == "POST" else None)
    return reply.status, (reply.json()["error"] or {}).get("code")


@pytest.mark.parametrize("fault", ["down", "slow", "full"])
def test_a_store_in_trouble_gives_503_to_those_who_need_it_and_harms_no_one_else(serve: Serve, fault: str) -> None:
    with running_redis("--appendonly", "yes") as redis:
        server, body = serve(devices="sim:10ms", store=redis.url), asking(300, stream=True)
        stream = events_of(server.send(RESPONSES, body))
        had = list(islice(stream, 10))
        strike, mend = {
            "down": (redis.kill, redis.start),
            "slow": (
                lambda: redis.process.send_signal(signal.SIGSTOP),
                lambda: redis.process.send_signal(signal.SIGCONT),
            ),
            "full": (
                lambda: redis.command("config", "set", "maxmemory", 1),
                lambda: redis.command("config", "set", "maxmemory", 0),
            ),
        }[fault]
        strike()
        assert code_of(server, "POST") == (503, "store_full" if fault == "full" else "store_unavailable")
        assert code_of(server, "GET", f"{RESPONSES}/{had[0]['response']['id']}")[0] == (200 if fault == "full" else 503)
        assert code_of(server, "POST", store=False) == (200, None)
        assert [server.request("POST", path, HI).status for path in (CHAT, MESSAGES)] == [200, 200]
        assert (server.request("GET", "/health/ready").status, server.metric("lastword_store_up")) == (200, 0)
        mend()
        assert essence(assert_whole(had + list(stream))) == uncut(server, body), "the stream only paused"
        assert code_of(server, "POST") == (200, None)
        assert [len(server.logs(it)) for it in ("Store unavailable", "Store available")] == [1, 1]


def test_a_long_outage_ends_a_stream_with_an_error_and_holds_up_no_shutdown(serve: Serve, sim: Server) -> None:
    with running_redis() as redis:
        patient, leaving = (serve(devices="sim:10ms", store=redis.url, grace_period=3) for _ in range(2))
        body = asking(500, stream=True, background=True)
        streams = [events_of(server.send(RESPONSES, body)) for server in (patient, leaving)]
        had = [list(islice(stream, 10)) for stream in streams]
        redis.process.send_signal(signal.SIGSTOP)
        leaving.process.terminate()
        assert leaving.wait_exit() == 0
        *more, error = streams[0]
        assert error["code"] == "store_unavailable"
        patient.wait_for_status(in_flight=0)
        patient.process.kill()
        redis.process.send_signal(signal.SIGCONT)
        other = serve(devices="sim:0ms", store=redis.url)
        for events in (had[0] + more, had[1]):
            assert essence(assert_whole(events + list(rest_of(other, events)))) == uncut(sim, body)


@pytest.mark.parametrize("keeps", ["nothing", "an old snapshot", "an old snapshot, and is long in coming back"])
def test_a_redis_that_restarts_without_its_writes_never_gives_a_spliced_answer(serve: Serve, keeps: str) -> None:
    with running_redis() as redis:
        server = serve(devices="sim:10ms", store=redis.url)
        stream = events_of(server.send(RESPONSES, asking(3000, stream=True)))
        had = list(islice(stream, 10))
        if keeps != "nothing":
            redis.command("save")
        seen = len(
            server.request("GET", f"{RESPONSES}/{had[0]['response']['id']}")
            .json()["output"][0]["content"][0]["text"]
            .split()
        )
        had += islice(stream, seen + 10)
        redis.kill()
        if "long" in keeps:
            assert list(stream)[-1]["code"] == "store_unavailable"
            redis.start()
        else:
            redis.start()
            assert list(stream)[-1]["code"] == "response_not_found"
        server.wait_for_metric("lastword_responses_failed_total", keeps != "nothing")
        wait_until(lambda: redis.command("dbsize") == "0", "the response to be removed")
        assert code_of(server, "GET", f"{RESPONSES}/{had[0]['response']['id']}") == (404, "response_not_found")
        server.wait_for_status(in_flight=0)


def test_store_false_and_refusals_write_nothing_and_all_else_expires(serve: Serve) -> None:
    with running_redis() as redis:
        server = serve(store=redis.url, store_retention="1s")

        def writes() -> str:
            return next(it for it in redis.command("info", "persistence").split() if it.startswith("rdb_changes"))

        def are_trials_over() -> bool:
            before = writes()
            time.sleep(0.5)
            return writes() == before

        server.wait_for_metric("lastword_store_up", 1)
        wait_until(are_trials_over, "each thread's trial of the store")
        at_first = writes()
        assert_whole(list(events_of(server.send(RESPONSES, asking(5, stream=True, store=False)))))
        assert (code_of(server, "POST", store=False)[0], code_of(server, "POST", background=True, top_p=9)[0]) == (
            200,
            400,
        )
        assert writes() == at_first
        paused = server.send(RESPONSES, asking(5000, stream=True))
        next(events_of(paused))
        paused.close()
        assert [code_of(server, "POST", background=it)[0] for it in (False, True)] == [200, 200]
        assert redis.command("dbsize") != "0"
        wait_until(lambda: redis.command("dbsize") == "0", "every key to expire")


def test_tls_and_a_password_that_no_log_shows(serve: Serve, tmp_path: Path, vacant: int) -> None:
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    line = [tool("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate]
    line += ["-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    subprocess.run(line, check=True, capture_output=True)
    tls = f"--tls-port {vacant} --tls-cert-file {certificate} --tls-key-file {key} --tls-auth-clients no"
    with running_redis(*tls.split(), "--requirepass", "hunter/2"):
        url, trusting = f"rediss://:hunter%2F2@127.0.0.1:{vacant}/3", {"SSL_CERT_FILE": str(certificate)}
        servers = [
            serve(env=trusting | {"LASTWORD_STORE": url + "\n"}),
            serve(env=trusting, store=url.replace("%2F2", "3")),
            serve(store=url),
        ]
        assert [code_of(server, "POST")[0] for server in servers] == [200, 503, 503]
        causes = [server.wait_for_log("Store unavailable")["cause"].lower() for server in servers[1:]]
        assert ("password" in causes[0], "certificate" in causes[1]) == (True, True), causes
        assert "hunter" not in "".join(line for server in servers for line in server.lines)
    refused = run("lastword", "serve", store="postgres://user:hunter2@host")
    assert (refused.returncode, "redis://" in refused.stderr, "hunter" in refused.stderr) == (2, True, False)


def as_now(event: Json) -> Json:
    """Since `lwr1` was sampled, a response has these fields too. They are null where nothing is stored of them."""
    if "response" not in event:
        return event
    return event | {"response": {"completed_at": None, "usage": None} | event["response"]}


@pytest.mark.parametrize("version", ["lwr1", "lwr2"])
def test_responses_that_an_earlier_release_stored_still_open_and_go_on(serve: Serve, version: str) -> None:
    sample = json.loads((ROOT / f"tests/stored/{version}.json").read_text())
    with running_redis() as redis:
        for *words, value in sample["redis"]:
            line = [tool("redis-cli"), "-p", str(redis.port), "-x", *words]
            subprocess.run(line, input=base64.b64decode(value), check=True, capture_output=True)
        server, key = serve(store=redis.url), {"Authorization": f"Bearer {sample['api_key']}"}
        wait_until(lambda: redis.command("zcard", "lastword:background") == "0", "the unfinished one to end")
        for stored in sample["responses"]:
            events = [as_now(event) for event in stored["events"]]
            response = events[-1]["response"]
            start = [{"response": response, "sequence_number": -1}]
            assert list(rest_of(server, start, key)) == events
            assert wait_for_end(server, response, key) == response
            listed = server.request("GET", f"{RESPONSES}/{response['id']}/input_items", headers=key)
            assert listed.json() == stored["input_items"]
