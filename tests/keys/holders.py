"""Two holders of keys, and what each can see."""

from pathlib import Path

from support import Engine, Json, Server
from support.calls import request

ANN, BOB = "ann-secret", "bob-secret"
COMPLETIONS = "/v1/completions"
# More than two blocks of any engine's cache.
PROMPT = [100 + at % 199 for at in range(300)]


def bearer(key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"}


def key_file(folder: Path, text: str = f"ann {ANN}\nbob {BOB}\n") -> Path:
    """It is replaced as the kubelet does it."""
    (folder / "next").write_text(text)
    return (folder / "next").replace(folder / "keys")


def cached(server: Server | Engine, key: str, **fields: object) -> int:
    """How many tokens of the prompt this key's holder is told were cached."""
    body: Json = {"prompt": PROMPT, "max_tokens": 1} | fields
    reply = request(server.api, "POST", COMPLETIONS, body, bearer(key))
    assert reply.status == 200, reply.text
    return (reply.json()["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)


def assert_each_has_a_cache_of_its_own(server: Server, **fields: object) -> None:
    assert [cached(server, key, **fields) >= 256 for key in (ANN, ANN)] == [False, True]
    assert cached(server, BOB, **fields) == 0
    assert cached(server, BOB, **fields) >= 256
