"""Downloads from a hub that the test runs itself."""

import hashlib
import json
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from harness import REAL_MODEL, Server

COMMIT = "1" * 40


@pytest.fixture
def hub(tmp_path: Path) -> Iterator[tuple[dict[str, str], list[str]]]:
    """Settings for a hub that breaks off the first download of each file, and the ranges that it was asked for."""
    files = {name: Path(hf_hub_download(REAL_MODEL, name)).read_bytes() for name in ("config.json", "tokenizer.json")}
    ranges: list[str] = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            if not self.path.startswith(("/api/models/our/model/", "/our/model/")):
                return self.send_error(404)
            listing = json.dumps({"sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}).encode()
            body, wanted = files.get(self.path.rpartition("/")[2], listing), self.headers["Range"]
            start = int(wanted[6:-1]) if wanted else 0
            ranges.extend([wanted] if wanted else [])
            self.send_response(206 if wanted else 200)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body) - start))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body[start:] if wanted or body is listing else body[:100])

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}, ranges
        server.shutdown()


def test_a_broken_download_is_continued_into_the_cache_that_python_reads(
    hub: tuple[dict[str, str], list[str]], tmp_path: Path
) -> None:
    env, ranges = hub
    for offline in ("0", "1"):
        with Server(model="our/model", devices="cpu", load_format="dummy", env=env | {"HF_HUB_OFFLINE": offline}) as it:
            it.wait_for_log("Model found")
    assert ranges == ["bytes=99-"] * 2
    cached = hf_hub_download("our/model", "tokenizer.json", cache_dir=tmp_path / "hub", local_files_only=True)
    assert Path(cached).read_bytes() == Path(hf_hub_download(REAL_MODEL, "tokenizer.json")).read_bytes()


@pytest.mark.parametrize(("model", "cause"), [("our/typo", "Check the name"), ("our/model", "only safetensors")])
def test_a_model_that_cannot_be_had_is_named(hub: tuple[dict[str, str], list[str]], model: str, cause: str) -> None:
    with Server(model=model, devices="cpu", env=hub[0]) as server:
        assert server.wait_exit() == 1
        assert any(model in line and cause in line for line in server.lines)
