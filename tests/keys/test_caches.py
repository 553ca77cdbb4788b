"""No key finds another's prompt in a prefix cache, and each finds its own."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path

import pytest

from agents.engines import chats_only, generating, refusal
from conftest import Start, Wrap
from keys.holders import ANN, BOB, COMPLETIONS, PROMPT, assert_each_has_a_cache_of_its_own, bearer, cached
from support import ROOT, Front, Json, Serve, Server, fake_vllm, holder
from support.engines import CHAT, wait_for_trials
from support.fakes.scripted_server import Scripted

HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}


@pytest.mark.parametrize("checker", ["flags", "file", "gateway", "pod", "both"])
def test_wherever_keys_are_checked_each_has_its_own(serve: Serve, front: Front, keys: Path, checker: str) -> None:
    if checker == "flags":
        server = serve(api_key=ANN, through=["sh", "-c", f'exec "$@" --api-key {BOB}', "sh"])
    else:
        server = serve(api_key_file=None if checker == "gateway" else keys)
    if checker not in ("flags", "file"):
        server = front(server, api_key_file=None if checker == "pod" else keys)
    assert_each_has_a_cache_of_its_own(server)


def test_keys_share_one_if_the_operator_asks_or_nobody_checks_them(serve: Serve, front: Front, keys: Path) -> None:
    for server in (serve(api_key_file=keys, share_prefix_cache=True), front(serve())):
        assert [cached(server, ANN), cached(server, BOB)] == [0, 288]


def test_a_cache_salt_divides_a_keys_cache_and_never_opens_anothers(serve: Serve, keys: Path) -> None:
    for server in (serve(), serve(api_key_file=keys)):
        assert [cached(server, ANN, cache_salt=salt) for salt in ("a", "b", None, "a", "")] == [0, 0, 0, 288, 288]
    assert cached(server, BOB, cache_salt="a") == 0
    assert server.request("POST", COMPLETIONS, {"prompt": "a", "cache_salt": 1}, bearer(ANN)).status == 400


@pytest.mark.parametrize("fault", ["kill", "terminate"])
def test_so_it_is_on_the_pod_that_an_answer_moves_to(serve: Serve, front: Front, keys: Path, fault: str) -> None:
    pods = [serve(devices="sim:10ms") for _ in range(2)]
    gateway = front(*pods, api_key_file=keys)
    events = gateway.send(COMPLETIONS, {"prompt": PROMPT, "max_tokens": 100, "stream": True}, bearer(ANN)).events()
    next(events)
    getattr((first := holder(pods)).process, fault)()
    assert list(events)[-1] == "[DONE]"
    (second,) = set(pods) - {first}
    assert [cached(second, "none"), cached(gateway, BOB), cached(gateway, ANN)] == [0, 0, 288]


def stop(server: Server) -> None:
    server.process.terminate()
    assert server.wait_exit() == 0


def test_and_after_a_warm_start(serve: Serve, keys: Path, tmp_path: Path) -> None:
    first = serve(api_key_file=keys, kv_cache_dir=tmp_path / "kv")
    cached(first, ANN)
    stop(first)
    second = serve(api_key_file=keys, kv_cache_dir=tmp_path / "kv")
    assert [cached(second, BOB), cached(second, ANN)] == [0, 288]
    assert cached(serve(kv_cache_dir=tmp_path / "kv"), ANN) == 0


def test_a_stored_prefix_with_a_salt_opens_for_its_key_alone(serve: Serve, keys: Path, tmp_path: Path) -> None:
    server = serve(api_key_file=keys, kv_cache_dir=shutil.copytree(ROOT / "tests/stored/lwkv2", tmp_path / "kv"))
    assert [cached(server, key, prompt=PROMPT[:17]) for key in (BOB, ANN)] == [0, 16]


def salts_in(posts: Path, key_word: str) -> list[object]:
    """Of each request that ran the model on a prompt for this word."""
    bodies = [it["body"] for it in map(json.loads, posts.read_text().splitlines()) if "token" not in it["path"]]
    return [body.get("cache_salt") for body in bodies if body.get("user") == key_word]


@pytest.mark.parametrize("flags", [["--plugin=on"], ["--plugin=off"], ["--dialect=sglang"]], ids=" ".join)
def test_every_request_of_a_moved_answer_has_its_keys_salt(
    start: Start, front: Front, keys: Path, tmp_path: Path, flags: list[str]
) -> None:
    engines = [start(fake_vllm(*flags, "--reasoning", f"--record={tmp_path}/posts")) for _ in range(2)]
    gateway = front(*engines, api_key_file=keys)
    wait_for_trials(gateway)
    events = gateway.send(CHAT, HI | {"max_tokens": 80, "stream": True, "user": "ann"}, bearer(ANN)).events()
    for _ in range(5):
        next(events)
    for engine in engines if "--dialect=sglang" in flags else [generating(*engines)]:
        engine.close()
    start(fake_vllm(*flags, "--reasoning", f"--record={tmp_path}/posts"), engine.port)
    assert list(events)[-1] == "[DONE]"
    anns = salts_in(tmp_path / "posts", "ann")
    assert (len(anns) > 1, len(set(anns))) == (True, 1)
    for fields in ({}, {"cache_salt": anns[0]}):
        assert gateway.request("POST", CHAT, HI | {"user": "bob"} | fields, bearer(BOB)).status == 200
    assert len({None, *anns, *salts_in(tmp_path / "posts", "bob")}) == 4


@pytest.mark.parametrize("way", ["gateway", "wrap"])
def test_a_key_that_only_the_engine_checks_has_a_salt(
    start: Start, front: Front, wrap: Wrap, tmp_path: Path, way: str
) -> None:
    engine = fake_vllm(f"--api-key={ANN}", f"--record={tmp_path}/posts")
    server = wrap(engine) if way == "wrap" else front(start(engine))
    assert server.request("POST", CHAT, HI | {"user": "ann"}, bearer(ANN)).status == 200
    (salt,) = salts_in(tmp_path / "posts", "ann")
    assert isinstance(salt, str)
    assert ANN not in salt


def test_routes_that_are_passed_on_have_one_too(scripted: Callable[..., Scripted], front: Front, keys: Path) -> None:
    engine = scripted(lambda *_: (200, {}), owner="vllm")
    gateway = front(engine, api_key_file=keys, pass_route="/own/*")
    asked = {"/invocations": HI, "/generate": {"text": "a"}, "/own/chat": HI, "/own/load": {"name": "a"}}
    for path, body in asked.items():
        assert gateway.request("POST", path, body, bearer(ANN)).status == 200
    salts = [body.pop("cache_salt", None) for body in engine.posts]
    assert (engine.posts, [salt is not None for salt in salts]) == ([*asked.values()], [True, True, True, False])


@pytest.mark.parametrize("stream", [False, True])
def test_an_unknown_engine_that_refuses_a_salt_gets_none(
    scripted: Callable[..., Scripted], front: Front, keys: Path, stream: bool
) -> None:
    def refuses(chat: Json) -> tuple[int, object] | None:
        return refusal("Extra inputs are not permitted: cache_salt") if "cache_salt" in chat else None

    engine = scripted(chats_only(refuses=refuses))
    gateway = front(engine, api_key_file=keys)
    for _ in range(2):
        reply = gateway.request("POST", CHAT, HI | {"stream": stream}, bearer(ANN))
        assert (reply.status, "error" in reply.text) == (200, False), reply.text
    assert ["cache_salt" in body for body in engine.posts] == [True, False, False]


def test_llama_server_takes_no_salt_so_it_caches_only_for_a_single_key(
    scripted: Callable[..., Scripted], front: Front, keys: Path
) -> None:
    engine = scripted(chats_only(), owner="llamacpp")
    for flags in ({"api_key_file": keys}, {"api_key": ANN}, {"api_key_file": keys, "share_prefix_cache": True}):
        assert front(engine, **flags).request("POST", CHAT, HI, bearer(ANN)).status == 200
    assert [body.get("cache_prompt") for body in engine.posts] == [False, None, None]
