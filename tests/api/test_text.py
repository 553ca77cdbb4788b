"""Text that other servers have got wrong. A grammar makes sim spell it out, a byte to a token."""

import time

import pytest

from drills.rollouts import nginx
from support import Json, Serve, Server, completion, text_of
from support.cuts import assert_resumes_at_every_token


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("said", "fields", "text", "reason"),
    [
        ("STOP! more", {"stop": "STOP!"}, "", "stop"),
        ("STOP! more", {"stop": "STOP!", "max_tokens": 3}, "STO", "length"),
        (" in London", {"stop": "Lond"}, " in ", "stop"),
        ("easy", {"stop": "end"}, "easy", "stop"),
        ("🌊", {}, "🌊", "stop"),
        ("🌊", {"max_tokens": 2}, "\ufffd", "length"),
    ],
)
def test_with_a_move_at_each_token(sim: Server, stream: bool, said: str, fields: Json, text: str, reason: str) -> None:
    body = completion(20, guided_choice=[said], stream=stream) | fields
    chunks = assert_resumes_at_every_token(sim, sim, "/v1/completions", body)
    assert (text_of(chunks), chunks[-1]["choices"][0]["finish_reason"]) == (text, reason)


def test_stray_continuation_bytes_keep_flowing(serve: Serve) -> None:
    chunks = serve(devices="sim:0ms").send("/v1/completions", completion(5000, logit_bias={0x80: 100})).chunks()
    assert [text_of([chunk]) for chunk in chunks] == ["\ufffd"] * 5000


@pytest.mark.nginx
@pytest.mark.slow
def test_comments_keep_nginx_open_for_30_seconds_and_tokens_then_come_one_by_one(serve: Serve) -> None:
    server = serve(devices="sim:500ms", max_num_seqs=1)
    ahead = server.send("/v1/completions", completion(8000))
    next(ahead.chunks())
    with nginx(server.api, read_timeout="20s") as address:
        chunks = server.send("/v1/completions", completion(8000), via=address).chunks()
        time.sleep(30)
        ahead.close()
        # A buffer would hold these back until it was full, which takes some twenty tokens.
        for _ in range(3):
            next(chunks)
        assert server.status()["outcomes"]["cancelled"] == 1
        assert server.metric("vllm:generation_tokens_total") < 75
