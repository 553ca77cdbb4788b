"""The gateway in front of a real router, whose pods are fakes that never repeat themselves."""

import json
import signal
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from agents.clients import SAMPLES, ask, gathered, read_until
from lastword_check import CASES, chat, chunks_of, cut_everywhere, gather, stream
from support import (
    PATIENCE,
    Engine,
    Front,
    Json,
    Server,
    fake_vllm,
    fronting,
    running,
    serving,
    text_of,
    wait_until,
    wrapping,
)
from support.calls import request
from support.engines import CHAT, Answer, assert_follows, assert_reply_follows, wait_for_trials
from support.fakes.distance import distant
from support.fakes.fake_vllm.oracle import fault_of
from support.fakes.proxy import Answer as Meddled
from support.fakes.proxy import proxy
from support.readers import named_events
from support.routers import ROUTERS, routing
from support.steering import spoil

Pod = Engine | Server

FAKE = {"model": "fake"}
LONG = FAKE | chat("Hi", max_tokens=100, seed=None)
BODIES = [LONG, LONG, *(FAKE | CASES[it] | {"seed": None} for it in ("tool call", "named tool", "schema"))]
ONLY_V1 = "envoy, only /v1"
each_router = pytest.mark.parametrize("router", [*ROUTERS, ONLY_V1])


@pytest.fixture
def stack() -> Iterator[ExitStack]:
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def through(stack: ExitStack) -> Front:
    """Starts a router before the pods, and a gateway before that."""

    def start(router: str, pods: Sequence[Pod], *words: str, **flags: object) -> Server:
        name, prefix = ("envoy", "/v1") if router == ONLY_V1 else (router, "/")
        address = stack.enter_context(routing(name, [it.api for it in pods], *words, prefix=prefix)).api
        gateway = stack.enter_context(fronting([address], **flags))
        wait_for_trials(gateway, PATIENCE)
        return gateway

    return start


def fake(stack: ExitStack, kind: str, *flags: str, **own: object) -> Pod:
    command = fake_vllm("--step=0.02", "--reasoning", f"--plugin={'off' if kind == 'stock' else 'on'}", *flags)
    if kind == "sglang":
        command.append("--dialect=sglang")
    return stack.enter_context(wrapping(command, **own) if kind == "wrap" else running(command))


def begun_on(pod: Pod, gateway: Server, bodies: Sequence[Json] = BODIES) -> list[Answer]:
    """Each is sent twice, so that a router that goes in turns gives some to each of two pods."""
    with ThreadPoolExecutor(2 * len(bodies)) as pool:
        answers = list(pool.map(lambda body: Answer(gateway, body, 3), [it for it in bodies for _ in range(2)]))
    wait_until(lambda: running_on(pod), "the pod to have a stream")
    return answers


def running_on(pod: Pod) -> int:
    if isinstance(pod, Server):
        return pod.status()["in_flight"]
    loads = pod.request("GET", "/v1/loads")
    return loads.json()["loads"][0]["num_running_reqs"] if loads.status == 200 else pod.running()


@each_router
@pytest.mark.parametrize("kind", ["plug-in", "sglang", "wrap", "stock"])
def test_a_kill_loses_nothing(stack: ExitStack, through: Front, router: str, kind: str) -> None:
    pods = [fake(stack, kind) for _ in range(2)]
    gateway = through(router, pods)
    (pool,) = gateway.status()["pods"]
    engine = {"sglang": "sglang", "wrap": "vllm (wrapped)"}.get(kind, "vllm")
    assert (pool["engine"], pool["promise"], pool["closed"]) == (f"{engine} (pool)", "continue", [])
    whole = [gateway.send(CHAT, LONG | {"stream": False}) for _ in range(2)]
    answers = begun_on(pods[0], gateway)
    pods[0].process.kill()
    for answer in answers:
        assert_follows(answer)
    for call in whole:
        assert_reply_follows(call.reply(), LONG)
    assert gateway.metric("lastword_moves_total") > 0
    assert gateway.status()["pods"][0]["health"] == "ready"


def test_a_stock_completion_goes_on_though_smg_takes_no_ids_for_a_prompt(stack: ExitStack, through: Front) -> None:
    pods = [fake(stack, "stock") for _ in range(2)]
    gateway = through("smg", pods)
    answers = begun_on(pods[0], gateway, [FAKE | {"prompt": "The keeper's 🐈 and 灯", "max_tokens": 100}] * 4)
    pods[0].process.kill()
    for answer in answers:
        assert_follows(answer)
    assert gateway.metric("lastword_moves_total") > 0


@pytest.mark.parametrize("case", ["completion", "two prompts", "stop strings", "logprobs", "n=3", "tool call"])
def test_and_from_any_token(stack: ExitStack, through: Front, case: str) -> None:
    gateway = through("smg", [fake(stack, "stock", "--step=0.001")], trial="off")
    verdicts = cut_everywhere(gateway.api, gateway.api, FAKE | CASES[case], oracle=fault_of)
    assert set(verdicts) <= {"equal", "different"}


def test_a_dying_pods_errors_do_not_send_an_answer_to_a_replay(stack: ExitStack) -> None:
    errors_left, replays, whole = 0, [], LONG | {"stream": True, "stream_options": {"include_usage": True}}

    def meddle(_: int, answer: Meddled) -> Meddled:
        nonlocal errors_left
        body = json.loads(between.bodies[-1])
        if (
            all(body.get(it) == whole[it] for it in ("messages", "max_tokens", "stream"))
            and "structured_outputs" not in body
        ):
            replays.append(body)
        elif errors_left:
            errors_left -= 1
            return Meddled(b'{"error": {"message": "EngineCore is dead"}}', 500, "application/json")
        return answer

    between = stack.enter_context(proxy(fake(stack, "stock", "--step=0.001"), meddle))
    gateway = stack.enter_context(fronting([between.api], pools="yes", trial="off"))
    wait_for_trials(gateway, PATIENCE)
    had = stream(gateway.api, whole)[:30]
    errors_left = 60
    rest = stream(gateway.api, whole | {"resume": "".join(piece for piece, _ in had)})
    assert fault_of(whole, gather(chunks_of(had + rest))) is None
    assert (errors_left, len(replays)) == (0, 1), "only the first request is as the client wrote it"


def test_a_call_goes_on_that_broke_its_schema_as_the_router_dropped_strict(stack: ExitStack, through: Front) -> None:
    pods = [fake(stack, "stock", "--step=0.1") for _ in range(2)]
    gateway, schema = through("vllm-router", pods), {"type": "object", "properties": {}, "additionalProperties": False}
    tool = {"type": "function", "function": {"name": "note", "strict": True, "parameters": schema}}
    answers = begun_on(pods[0], gateway, [LONG | {"tools": [tool], "tool_choice": "required"}])
    for answer in answers:
        answer.read_until('"arguments": "name"')
    pods[0].process.kill()
    for joined in (it.joined() for it in answers):
        (call,) = joined["choices"][0]["delta"]["tool_calls"].values()
        assert json.loads(call["function"]["arguments"]).keys() == {"name", "age"}
    assert gateway.metric("lastword_moves_total") > 0


@pytest.mark.parametrize(("router", "kind"), [("smg", "plug-in"), ("vllm-router", "stock")])
def test_nor_where_a_router_goes_by_prefixes(stack: ExitStack, through: Front, router: str, kind: str) -> None:
    pods = [fake(stack, kind) for _ in range(2)]
    answer = Answer(through(router, pods, "--policy=cache_aware"), LONG)
    next(it for it in pods if running_on(it)).process.kill()
    assert_follows(answer)


@pytest.mark.parametrize("kind", ["plug-in", "stock"])
def test_a_pool_with_a_dead_pod_turns_ready(stack: ExitStack, kind: str) -> None:
    pods = [fake(stack, kind, "--step=0.002") for _ in range(2)]
    envoy = stack.enter_context(routing("envoy", [it.api for it in pods]))
    pods[0].process.kill()
    with fronting([envoy.api]) as gateway:
        assert [(it["promise"], it["closed"]) for it in wait_for_trials(gateway, PATIENCE)] == [("continue", [])]


def test_samples_that_fail_do_not_open_the_routers_circuit_breakers(stack: ExitStack, through: Front) -> None:
    pods = [fake(stack, "stock", "--flaw=no-scores") for _ in range(2)]
    answers = begun_on(pods[0], through("vllm-router", pods, hold_timeout="10s"), [LONG])
    pods[0].process.kill()
    assert [fault_of(it.body, it.joined(), "fakeno-scores") for it in answers] == [None, None]


def test_a_whole_response_whose_weights_are_gone_starts_over(stack: ExitStack, through: Front) -> None:
    pods = [fake(stack, "plug-in", f"--weights={weights}") for weights in ("old", "new")]
    gateway, body = through("vllm-router", pods), LONG | {"stream": False, "ignore_eos": True}
    calls = [gateway.send(CHAT, body) for _ in range(4)]
    wait_until(lambda: [it["output_tokens"] > 0 for it in gateway.status()["requests"]] == [True] * 4, "their tokens")
    pods[0].process.kill()
    assert [fault_of(body, gather([call.reply().json()]), "new") for call in calls] == [None] * 4
    assert gateway.metric("lastword_moves_total") > 0


@each_router
def test_wrap_hands_its_answers_back_before_its_grace_is_over(stack: ExitStack, through: Front, router: str) -> None:
    pods = [fake(stack, "wrap", grace_period="3s") for _ in range(2)]
    gateway, long = through(router, pods), LONG | {"max_tokens": 200, "ignore_eos": True}
    answers = begun_on(pods[0], gateway, [long])
    pods[0].process.send_signal(signal.SIGTERM)
    assert [it.joined()["usage"][1] for it in answers] == [200, 200]
    assert pods[0].wait_exit() == 0
    assert gateway.metric("lastword_moves_total", cause="handed_back") > 0


@pytest.mark.parametrize("router", ["vllm-router", ONLY_V1, "smg"])
def test_our_own_engine_goes_on_token_for_token(stack: ExitStack, through: Front, router: str) -> None:
    pods = [stack.enter_context(serving(devices="sim:10ms")) for _ in range(2)]
    body = {"model": "sim", "prompt": "the last word", "max_tokens": 100, "seed": 7, "stream": True}
    expected, gateway = text_of(pods[1].send("/v1/completions", body).chunks()), through(router, pods)
    answers = begun_on(pods[0], gateway, [body] * 3)
    pods[0].process.kill()
    assert [it.joined()["choices"][0]["text"] for it in answers] == [expected] * 6
    assert gateway.metric("lastword_moves_total") > 0


def test_a_stream_on_a_pod_that_hangs_goes_on_at_the_same_address(stack: ExitStack, through: Front) -> None:
    pods = [fake(stack, "plug-in") for _ in range(2)]
    gateway = through("envoy", pods, token_timeout="500ms")
    answers = begun_on(pods[0], gateway)
    pods[0].process.send_signal(signal.SIGSTOP)
    for answer in answers:
        assert_follows(answer)
    assert gateway.metric("lastword_moves_total", cause="pod_stalled") > 0
    assert [line["health"] for line in gateway.logs("Pod changed")] == ["Ready"]


def test_a_dead_pod_that_the_router_still_uses_holds_no_request_up(stack: ExitStack, through: Front) -> None:
    pods = [fake(stack, "plug-in") for _ in range(3)]
    gateway, body = through("envoy", pods), LONG | {"max_tokens": 4}
    pods[0].process.kill()
    until = time.monotonic() + 3
    while time.monotonic() < until:
        for call in [gateway.send(CHAT, body | {"stream": False}) for _ in range(20)]:
            assert_reply_follows(call.reply(), body)
    envoy = gateway.status()["pods"][0]["url"].removeprefix("http://")
    assert 503 in [request(envoy, "GET", "/health").status for _ in range(12)]
    assert [line["health"] for line in gateway.logs("Pod changed")] == ["Ready"]


@pytest.mark.parametrize(("router", "kind"), [("smg", "plug-in"), ("smg", "wrap"), ("envoy", "plug-in")])
def test_an_answer_goes_on_only_on_a_pod_with_its_weights(
    stack: ExitStack, through: Front, router: str, kind: str
) -> None:
    pods = [fake(stack, kind, f"--weights={weights}") for weights in ("old", "new", "old")]
    gateway = through(router, pods)
    answers = begun_on(pods[0], gateway, [LONG] * 3)
    pods[0].process.kill()
    for joined in (it.joined() for it in answers):
        assert "error" not in joined
        assert None in [fault_of(answers[0].body, joined, weights) for weights in ("old", "new")]
    assert gateway.metric("lastword_moves_total") > 0


@pytest.mark.parametrize("kind", ["plug-in", "stock"])
def test_and_ends_with_an_error_if_none_is_known_to_have_them(stack: ExitStack, through: Front, kind: str) -> None:
    pods = [fake(stack, kind, f"--weights={weights}") for weights in ("old", "new")]
    answers = begun_on(pods[0], through("vllm-router", pods, hold_timeout="3s"), [LONG])
    pods[0].process.kill()
    ends = [it.joined() for it in answers]
    assert sorted("error" in it for it in ends) == [False, True]
    assert fault_of(answers[0].body, next(it for it in ends if "error" not in it), "new") is None


@pytest.mark.busy
def test_one_new_stock_pod_among_many_is_found_before_an_answer_goes_on(stack: ExitStack) -> None:
    victim, changed, other = (fake(stack, "stock", "--weights=old") for _ in range(3))
    # One engine stands for the other 46 pods, which are more than the smallest census would reach. Each pod gets two
    # turns, since a probe may take one.
    others = [f"127.0.0.1:{stack.enter_context(distant(other.port)).port}" for _ in range(46)]
    envoy = stack.enter_context(routing("envoy", [victim.api, changed.api, *others]))
    gateway = stack.enter_context(fronting([envoy.api], hold_timeout="3s"))
    wait_for_trials(gateway, PATIENCE)
    answers = begun_on(victim, gateway, [LONG | {"max_tokens": 300}] * 52)
    spoil(changed, "other weights")
    victim.process.kill()
    ends = [it.joined() for it in answers]
    assert any("error" in it for it in ends), "the answers that were cut must not go on"
    assert {fault_of(answers[0].body, it, "old") for it in ends if "error" not in it} == {None}


def test_a_census_does_not_fill_a_pods_queue(stack: ExitStack) -> None:
    """smg would turn every request away from it."""
    pod, loads = fake(stack, "stock", "--step=0.05"), list[int]()
    gateway = stack.enter_context(fronting([stack.enter_context(routing("envoy", [pod.api])).api]))

    def has_been_sampled() -> bool:
        loads.append(running_on(pod))
        return gateway.status()["pods"][0]["promise"] == "continue"

    wait_until(has_been_sampled, "the trial, which takes longer")
    assert gateway.metric("lastword_trial_tokens_total") > 0
    assert 0 < max(loads) <= 8


def test_a_new_pod_that_is_too_slow_for_the_census_gets_no_answer_either(stack: ExitStack) -> None:
    victim, slow, other = (fake(stack, "stock", "--weights=old") for _ in range(3))
    distance = stack.enter_context(distant(slow.port))
    envoy = stack.enter_context(routing("envoy", [victim.api, f"127.0.0.1:{distance.port}", other.api]))
    gateway = stack.enter_context(fronting([envoy.api], hold_timeout="10s"))
    wait_for_trials(gateway, PATIENCE)
    answers = begun_on(victim, gateway, [LONG] * 6)
    victim.process.send_signal(signal.SIGSTOP)
    wait_until(lambda: not running_on(slow), "its own answers to end")
    spoil(slow, "other weights")
    distance.seconds = 6  # Longer than a census waits
    victim.process.kill()
    ends = [it.joined() for it in answers]
    assert {fault_of(answers[0].body, it, "old") for it in ends if "error" not in it} == {None}
    assert gateway.metric("lastword_moves_total") > 0


def test_an_answer_with_scores_does_not_go_on_where_there_are_none_and_few_are_asked_for(
    stack: ExitStack, through: Front, tmp_path: Path
) -> None:
    pods = [fake(stack, "stock", f"--record={tmp_path / 'posts'}") for _ in range(2)]
    gateway = through("envoy", pods, hold_timeout="3s")
    answers = begun_on(pods[0], gateway, [LONG])
    spoil(pods[1], "no-scores")
    (tmp_path / "posts").write_text("")
    pods[0].process.kill()
    assert sorted("error" in it.joined() for it in answers) == [False, True]
    assert 0 < (tmp_path / "posts").read_text().count('"echo": true') < 10


@pytest.mark.parametrize("router", ["smg", "vllm-router"])
def test_a_strict_router_takes_what_coding_agents_send(
    stack: ExitStack, through: Front, router: str, tmp_path: Path
) -> None:
    gateway = through(router, [fake(stack, "plug-in", "--step=0.001", f"--record={tmp_path / 'posts'}")])
    for sample in (json.loads(it.read_text()) for it in SAMPLES):
        path = sample["path"].partition("?")[0]
        limit = "max_tokens" if path == "/v1/messages" else "max_output_tokens"
        assert ask(gateway, path, sample["body"] | FAKE | {limit: 4}).output_tokens == 4
    thought = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm", "signature": ""}]}
    turns = [{"role": "user", "content": "a"}, thought, {"role": "user", "content": "b"}]
    ask(gateway, "/v1/messages", FAKE | {"messages": turns, "max_tokens": 4})
    given = json.loads((tmp_path / "posts").read_text().splitlines()[-1])["body"]["messages"][1]
    assert "Hm" in (given.get("reasoning"), given.get("reasoning_content"))
    assert [it["outcome"] for it in gateway.logs("Request ended")].count("refused") == 0


def test_and_an_answer_to_a_screenshot_after_earlier_thinking_goes_on(stack: ExitStack, through: Front) -> None:
    pods = [fake(stack, "stock", "--step=0.05") for _ in range(2)]
    gateway = through("smg", pods, hold_timeout="10s")
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    thought = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm", "signature": ""}]}
    shown = {"role": "user", "content": [image, {"type": "text", "text": "What is this?"}]}
    body = {"messages": [{"role": "user", "content": "a"}, thought, shown], "max_tokens": 60, "stream": True}
    calls = [gateway.send("/v1/messages", FAKE | body | {"thinking": {"type": "adaptive"}}) for _ in range(4)]
    begun = [(read_until(events, "thinking_delta"), events) for events in map(named_events, calls)]
    pods[0].process.kill()
    assert [gathered([*had, *events]).output_tokens for had, events in begun] == [60] * 4
    assert gateway.metric("lastword_moves_total") > 0


@pytest.mark.parametrize("router", ["smg", ONLY_V1])
def test_an_sglang_that_only_embeds_is_not_crashed_by_a_greeting(stack: ExitStack, through: Front, router: str) -> None:
    pod = fake(stack, "sglang", "--is-embedding")
    gateway = through(router, [pod])
    assert gateway.request("POST", "/v1/embeddings", FAKE | {"input": "a"}).status == 200
    assert pod.process.poll() is None


def test_pods_that_each_have_a_proxy_are_pools_only_if_the_operator_says_so(stack: ExitStack) -> None:
    proxies = [stack.enter_context(routing("envoy", [fake(stack, "plug-in").api])).api for _ in range(2)]
    for addresses, flags, engine in [(2, [], "vllm"), (2, ["--pools"], "vllm (pool)"), (1, ["--pools=no"], "vllm")]:
        with fronting(proxies[:addresses], *flags) as gateway:
            assert [it["engine"] for it in wait_for_trials(gateway)] == [engine] * addresses
