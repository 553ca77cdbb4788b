"""A pod's promise is what it has passed a trial of, and an answer that is not streamed keeps its work."""

import json
import signal
from pathlib import Path

import pytest

from conftest import Start, Wrap
from lastword_check import TOOL, chat, path_of
from support import Front, Json, Serve, Server, fake_vllm, wait_until
from support.engines import CHAT, LONG, Answer, assert_follows, assert_reply_follows, busy, wait_for_trials

pytestmark = pytest.mark.slow

STOCK = ["prompt_text", "completion", "forcing", "calls", "whole"]


def recorded(log: Path, by_trial: bool) -> list[Json]:
    posts = [json.loads(line) for line in log.read_text().splitlines()]
    return [it["body"] for it in posts if (it["headers"].get("user-agent") == "lastword-trial") == by_trial]


@pytest.mark.parametrize(
    ("flags", "promise", "passed", "closed"),
    [
        (["--plugin=on"], "continue", ["output", *STOCK], []),
        ([], "continue", STOCK, []),
        (["--release=0.35"], "continue", ["prompt_ids", *STOCK], []),
        (["--reasoning"], "continue", ["prompt_text", "forcing", "calls", "whole"], []),
        (["--plugin=claimed"], "continue", STOCK, ["output"]),
        (["--release=closed"], "continue_plain_text", ["completion", "whole"], ["prompt_text", "forcing"]),
        (["--release=rust"], "continue_plain_text", ["prompt_text", "completion", "forcing", "whole"], ["calls"]),
        (["--dialect=sglang", "--plugin=on"], "continue", ["output", "prompt_text", "whole"], []),
        (["--dialect=sglang", "--plugin=claimed"], "continue_plain_text", ["prompt_text", "whole"], ["output"]),
        (["--dialect=sglang"], "continue_plain_text", ["prompt_text", "whole"], []),
        (["--dialect=llama"], "continue_plain_text", ["prompt_text", "whole"], []),
        (["--dialect=other"], "replay", [], []),
    ],
)
def test_status_shows_what_a_pod_passed_and_a_closed_way_is_told_of(
    start: Start, front: Front, flags: list[str], promise: str, passed: list[str], closed: list[str]
) -> None:
    gateway = front(start(fake_vllm("--step=0", *flags)))
    (pod,) = wait_for_trials(gateway)
    assert (pod["promise"], pod["passed"], pod["closed"]) == (promise, passed, closed)
    assert gateway.metric("lastword_pods_with_closed_ways") == bool(closed)
    table = gateway.control("status").stdout
    assert promise in table
    assert ",".join(passed) in table
    assert ("has failed its trial of" in table) == bool(closed)
    if closed:
        warning = "A pod has failed a way of continuing answers, so they take the next best"
        assert gateway.wait_for_log(warning)["closed"] == ",".join(closed)


def test_no_trial_fails_by_what_the_model_happened_to_write(start: Start) -> None:
    # About one of the fake's tokens in ten ends inside a character.
    engine = start(fake_vllm("--step=0", "--plugin=on"))
    for _ in range(40):
        with Server("gateway", backends=engine.api) as gateway:
            assert [pod["passed"] for pod in wait_for_trials(gateway)] == [["output", *STOCK]]


def test_a_gateway_shows_the_promises_of_our_own_pods(serve: Serve, wrap: Wrap, front: Front) -> None:
    pods = [serve(), wrap(fake_vllm("--step=0"))]
    found = {pod["engine"]: (pod["promise"], pod["passed"]) for pod in wait_for_trials(front(*pods))}
    assert found == {"lastword": ("continue", ["output"]), "vllm (wrapped)": ("continue", STOCK)}


def test_a_pod_is_tried_once_and_again_when_another_release_takes_its_place(
    start: Start, front: Front, tmp_path: Path
) -> None:
    old = start(fake_vllm("--step=0", f"--record={tmp_path}/log"))
    gateway = front(old)
    wait_for_trials(gateway)
    count = len(recorded(tmp_path / "log", by_trial=True))
    assert_follows(Answer(gateway, LONG))
    assert len(recorded(tmp_path / "log", by_trial=True)) == count
    old.process.kill()
    gateway.wait_for_metric("lastword_gateway_pods_ready", 0)
    start(fake_vllm("--step=0", "--release=closed"), old.port)
    gateway.wait_for_metric("lastword_pods_with_closed_ways", 1)


@pytest.mark.parametrize("flags", [[], ["--release=closed"], ["--plugin=claimed"], ["--dialect=llama"]])
def test_no_answer_waits_for_the_trial_of_a_pod_that_starts_slowly(
    start: Start, front: Front, flags: list[str]
) -> None:
    first = start(fake_vllm("--step=0.1", *(flag for flag in flags if flag.startswith("--dialect"))))
    gateway = front(first)
    answer = Answer(gateway, chat("Hi", max_tokens=16), 8)
    first.process.kill()
    first.process.wait()
    start(fake_vllm(*flags, "--step=0.2", "--load-time=1"), first.port)
    assert_follows(answer)
    assert not gateway.logs("Pod tried")


@pytest.mark.parametrize("flags", [[], ["--reasoning"], ["--dialect=sglang"], ["--dialect=llama", "--reasoning"]])
@pytest.mark.parametrize(
    "body", [LONG, LONG | {"stop": ["r"]}, LONG | {"max_tokens": 17}, {"prompt": "Hi", "max_tokens": 40, "seed": 1}]
)
def test_a_response_that_is_built_from_a_stream_is_the_engines_own(
    start: Start, front: Front, tmp_path: Path, flags: list[str], body: Json
) -> None:
    engine = start(fake_vllm("--step=0", "--repeatable", *flags, f"--record={tmp_path}/log"))
    gateway = front(engine)
    wait_for_trials(gateway)
    built, own = (server.request("POST", path_of(body), body) for server in (gateway, engine))
    assert built.json() | {"id": 0, "created": 0} == own.json() | {"id": 0, "created": 0}
    assert (built.headers["content-type"], built.headers["x-engine"]) == ("application/json", "fake")
    assert [it.get("stream") for it in recorded(tmp_path / "log", by_trial=False)] == [True, None]


@pytest.mark.parametrize(
    "fields", [{"tools": [TOOL]}, {"n": 2}, {"logprobs": True}, {"x_theirs": 1}, {"max_tokens": 4}]
)
def test_a_request_whose_response_could_differ_is_sent_as_it_is(
    start: Start, front: Front, tmp_path: Path, fields: Json
) -> None:
    gateway = front(start(fake_vllm("--step=0", f"--record={tmp_path}/log")))
    wait_for_trials(gateway)
    assert_reply_follows(gateway.request("POST", CHAT, LONG | fields), LONG | fields)
    assert recorded(tmp_path / "log", by_trial=False) == [LONG | fields]


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGUSR2, signal.SIGHUP])
@pytest.mark.parametrize("other_weights", [False, True])
def test_an_answer_that_is_not_streamed_keeps_its_work_or_on_other_weights_starts_over(
    start: Start, front: Front, tmp_path: Path, fault: int, other_weights: bool, vacant: int
) -> None:
    first = start(fake_vllm("--reasoning"))
    gateway, body = front(first, f"127.0.0.1:{vacant}", token_timeout="500ms"), LONG | {"max_tokens": 400}
    wait_for_trials(gateway)
    before, call = first.generated(), gateway.send(CHAT, body)
    busy(gateway, first)
    weights = ["serve", "other"] if other_weights else []
    second = start(fake_vllm(*weights, "--reasoning", "--step=0", f"--record={tmp_path}/log"), vacant)
    gateway.wait_for_metric("lastword_gateway_pods_ready", 2)
    wait_for_trials(gateway)
    wait_until(lambda: first.generated() > before + 100, "100 tokens")
    tried = second.generated()
    first.process.send_signal(fault)
    reply = call.reply()
    assert reply.json()["usage"]["completion_tokens"] == 400
    if not other_weights:
        assert_reply_follows(reply, body)
    assert second.generated() - tried >= 400 if other_weights else second.generated() - tried < 320
