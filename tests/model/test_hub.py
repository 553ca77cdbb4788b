"""Downloads from a hub that the test runs itself."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest
from huggingface_hub import hf_hub_download

from support import PATIENCE, Server, wait_until
from support.fakes import scripted
from support.fakes.hub import LISTING, MODEL, WEIGHTS, Exchange, Hub, hosting

TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
FILES = scripted.files() | {TOOL_TEMPLATE: scripted.PLAIN.encode()}
FALLBACK = "The hub did not give the model, so the cached one is used"
Start = Callable[..., Server]


@pytest.fixture
def hub() -> Iterator[Hub]:
    with hosting(dict(FILES)) as hub:
        yield hub


@pytest.fixture
def pod(hub: Hub, tmp_path: Path) -> Start:
    def start(env: dict[str, str] | None = None, **flags: Any) -> Server:
        own = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": "",
            "HF_TOKEN": "",
            "HF_HUB_OFFLINE": "0",
        }
        return Server(**{"model": MODEL, "devices": "cpu"} | flags, env=own | (env or {}))

    return start


def found(server: Server) -> Server:
    with server:
        server.wait_for_log("Model found")
    return server


def refusal(server: Server) -> str:
    with server:
        assert server.wait_exit() == 1
    return "".join(line for line in server.lines if "ERROR" in line)


def unfinished_sizes(home: Path) -> list[int]:
    sizes = []
    for path in home.glob("**/*.incomplete"):
        # A download that has ended since the listing has renamed its file.
        with suppress(FileNotFoundError):
            sizes.append(path.stat().st_size)
    return sizes


def cached(home: Path, name: str) -> Path:
    return Path(hf_hub_download(MODEL, name, cache_dir=home / "hub", local_files_only=True))


def assert_sound(home: Path) -> None:
    assert {name: cached(home, name).read_bytes() for name in FILES} == FILES
    assert len(list(home.glob("hub/*/blobs/*"))) == len(FILES)


def status(code: int, **headers: object) -> Callable[[Exchange], bool]:
    return lambda it: it.answer(code, {name.replace("_", "-"): value for name, value in headers.items()})


def test_a_download_goes_on_while_its_tries_make_progress(hub: Hub, pod: Start, tmp_path: Path) -> None:
    hub.fail(WEIGHTS, *[lambda it: it.give(it.data[:1001])] * 8)
    found(pod())
    assert [start for name, start in hub.asked if name == WEIGHTS] == list(range(0, 9000, 1000))
    assert_sound(tmp_path)
    hub.asked.clear()
    found(pod({"HF_HUB_OFFLINE": "1"}))
    assert hub.asked == []


BAD_200S: dict[str, Callable[[Exchange], bool]] = {
    "half, with no length": lambda it: it.answer(200, {}, it.data[: len(it.data) // 2]),
    "a proxy's page": lambda it: it.answer(200, {"Content-Length": 8}, b"Blocked."),
    "a changed byte": lambda it: it.give(it.data[:-2] + b"?" + it.data[-1:]),
    "too much": lambda it: it.answer(200, {}, it.data * 2),
}


@pytest.mark.parametrize("name", [WEIGHTS, "tokenizer.json"])
@pytest.mark.parametrize("fault", BAD_200S)
def test_a_bad_200_never_enters_the_cache(hub: Hub, pod: Start, tmp_path: Path, fault: str, name: str) -> None:
    hub.fail(name, BAD_200S[fault])
    found(pod())
    assert_sound(tmp_path)


def test_a_hub_that_stays_wrong_is_given_up_and_leaves_no_blob(hub: Hub, pod: Start, tmp_path: Path) -> None:
    hub.fail(WEIGHTS, *[BAD_200S["a changed byte"]] * 99)
    assert "not what the hub described" in refusal(pod())
    assert len(list(tmp_path.glob("hub/*/blobs/*"))) == len(FILES) - 1


def test_a_cache_that_is_already_spoilt_is_mended_and_an_edit_is_kept(pod: Start, tmp_path: Path) -> None:
    found(pod())
    cached(tmp_path, WEIGHTS).write_bytes(FILES[WEIGHTS][:-9])
    cached(tmp_path, "tokenizer.json").write_bytes(b"Blocked.")
    assert "is not whole" in refusal(pod({"HF_HUB_OFFLINE": "1"}))
    found(pod())
    assert_sound(tmp_path)
    edited = scripted.edited(FILES, "config.json", max_position_embeddings=99)["config.json"]
    cached(tmp_path, "config.json").write_bytes(edited)
    assert found(pod()).logs("Model found")[0]["context"] == 99


def test_two_pods_whose_locks_do_nothing_and_a_killed_one_share_a_cache(hub: Hub, pod: Start, tmp_path: Path) -> None:
    go_on, half = threading.Event(), len(FILES[WEIGHTS]) // 2

    def pause(it: Exchange) -> bool:
        first = max(half - it.start, 1)
        it.give(it.data[:first])
        go_on.wait(PATIENCE)
        it.wfile.write(it.data[first:])
        return True

    def wait_for_halves(count: int) -> None:
        wait_until(lambda: unfinished_sizes(tmp_path).count(half) == count, "a half")
        wait_until(lambda: [name for name, _ in hub.asked].count(WEIGHTS) == count, "its request")
        # The next pod then locks another file.
        for lock in tmp_path.glob("hub/.locks/*/*"):
            lock.unlink()

    hub.fail(WEIGHTS, pause, pause, pause)
    with pod():
        wait_for_halves(1)
    with pod() as first:
        wait_for_halves(2)
        with pod() as second:
            wait_for_halves(3)
            go_on.set()
            assert first.wait_for_log("Model found")["fingerprint"] == second.wait_for_log("Model found")["fingerprint"]
    assert [start for name, start in hub.asked if name == WEIGHTS] == [0, half - 1, half - 1]
    assert cached(tmp_path, WEIGHTS).read_bytes() == FILES[WEIGHTS]


@pytest.mark.parametrize("name", [LISTING, WEIGHTS])
def test_a_busy_hub_is_waited_out(hub: Hub, pod: Start, name: str) -> None:
    hub.fail(name, status(429, Retry_After=2), status(503))
    began = time.monotonic()
    found(pod())
    assert time.monotonic() - began > 2


@pytest.mark.parametrize("fault", ["listing", "weights", "silence", "no longer supported"])
def test_a_whole_cached_copy_is_served_when_a_newer_cannot_be_had(hub: Hub, pod: Start, fault: str) -> None:
    before = found(pod()).logs("Model found")[0]["fingerprint"]
    hub.commit, hub.files = (
        "2" * 40,
        scripted.files(script=["newer"]) | {WEIGHTS: scripted.files(script=["aa", "bb"])[WEIGHTS]},
    )
    if fault == "no longer supported":
        hub.files = scripted.edited(hub.files, "config.json", model_type="mamba")
    elif fault == "silence":
        hub.fail(WEIGHTS, lambda it: it.give(b"") and not it.rfile.read(), status(404))
    else:
        hub.fail(LISTING if fault == "listing" else WEIGHTS, *[status(429, Retry_After=300)] * 2)
    for _ in range(2):
        server = found(pod())
        assert (len(server.logs(FALLBACK)), server.logs("Model found")[0]["fingerprint"]) == (1, before)


def test_the_token_is_found_where_pythons_client_finds_it(hub: Hub, pod: Start, tmp_path: Path) -> None:
    (tmp_path / "token").write_text("saved\n")
    (tmp_path / "other").write_text("by path")
    env: dict[str, str] = {}
    for more, token in [
        ({}, "Bearer saved"),
        ({"HF_TOKEN_PATH": str(tmp_path / "other")}, "Bearer by path"),
        ({"HUGGING_FACE_HUB_TOKEN": "older"}, "Bearer older"),
        ({"HF_TOKEN": "newer\n"}, "Bearer newer"),
        ({"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}, None),
    ]:
        env |= more
        hub.tokens.clear()
        found(pod(env, download_dir=tmp_path / "elsewhere"))
        assert hub.tokens == {token}
    assert not (tmp_path / "hub").exists()


@pytest.mark.parametrize(
    ("files", "flags", "cause"),
    [
        (FILES, {"model": "our/typo"}, "Check the name"),
        (FILES, {"max_model_len": "1M"}, "the model's context is"),
        (FILES | {"tokenizer.json": b"{}"}, {}, "tokenizer.json"),
        (scripted.edited(FILES, "config.json", model_type="mamba"), {}, f"-- vllm serve {MODEL}"),
        ({name: FILES[name] for name in ("config.json", WEIGHTS)}, {}, "has no tokenizer.json. To serve it with vLLM"),
        ({name: data for name, data in FILES.items() if name != WEIGHTS}, {}, "only safetensors"),
    ],
    ids=range(6),
)
def test_a_model_is_refused_before_its_weights_come(
    hub: Hub, pod: Start, files: dict[str, bytes], flags: dict[str, str], cause: str
) -> None:
    hub.files = files
    assert cause in refusal(pod(**flags))
    assert WEIGHTS not in dict(hub.asked)
