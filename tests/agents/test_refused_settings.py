"""An agent sends the same settings with every turn, so one that the engine refuses is left out if it can be."""

from collections.abc import Callable

import pytest

from agents.clients import (
    ask,
    assistant,
    both_apis,
    budget,
    effort,
    error_of,
    gathered,
    image,
    log_line,
    named_request,
    read_until,
    request,
    tool_round,
    user,
    whole_and_streamed,
)
from agents.engines import Pair, chats_only, refusal
from conftest import Wrap
from support import Front, Json, Serve, Server, holder
from support.fakes.scripted_server import Scripted
from support.readers import MESSAGES, RESPONSES, named_events, rest_of
from support.steering import refused, steered

# In vLLM's words.
NO_SWITCH = refusal("chat_template is not supported for Mistral tokenizers.", "chat_template")
NO_BUDGET = refusal("thinking_token_budget is set but reasoning_config is not configured.")
NO_ROOM = refusal("This model's maximum context length is 8192 tokens. However, you requested 32000 output tokens.")
NO_IMAGE = refusal("smol is not a multimodal model")


def no_effort(level: str, model: str = "Harmony") -> tuple[int, object]:
    return refusal(f"reasoning_effort={level!r} is not supported by {model}.", "reasoning_effort")


def refuses_everything(chat: Json) -> tuple[int, object] | None:
    for is_refused, answer in [
        ("chat_template_kwargs" in chat, NO_SWITCH),
        ("reasoning_effort" in chat, no_effort(chat.get("reasoning_effort", ""))),
        (any(isinstance(message["content"], list) for message in chat["messages"]), NO_IMAGE),
        ("max_tokens" in chat, NO_ROOM),
        ("thinking_token_budget" in chat, NO_BUDGET),
    ]:
        if is_refused:
            return answer
    return None


def demanding(path: str, **fields: object) -> Json:
    turns = [user("Look."), *tool_round(path, [image(path)]), *tool_round(path, [image(path)], "c2")]
    return request(path, *turns, limit=32000) | budget(path, 1024) | effort(path, "xhigh") | fields


def too_much_for_sim(path: str, **fields: object) -> Json:
    """`sim` refuses its image, and a small context its limit."""
    return request(path, user("Look."), *tool_round(path, [image(path)]), limit=32000, seed=7) | fields


@both_apis
@whole_and_streamed
def test_one_refusal_after_another_ends_in_one_good_answer(pair: Pair, path: str, stream: bool) -> None:
    gateway, headers = pair.answers(chats_only(refuses=refuses_everything)), named_request()
    before = gateway.metric("lastword_requests_total")
    assert ask(gateway, path, demanding(path, stream=stream), headers).text == "fine"
    line = log_line(gateway, headers)
    assert (line["outcome"], line.keys() & {"error", "lost", "untranslated"}) == ("completed", set())
    assert gateway.metric("lastword_requests_total") == before + 1


@pytest.mark.slow
def test_so_it_does_for_a_stream_that_began_while_it_was_held(
    scripted: Callable[..., Scripted], front: Front, vacant: int
) -> None:
    gateway = front(f"127.0.0.1:{vacant}", served_model_name="odd")
    bodies = [(MESSAGES, {}), (RESPONSES, {"store": False}), (RESPONSES, {"store": True})]
    calls = [gateway.send(path, demanding(path, model="odd", stream=True, **fields)) for path, fields in bodies]
    assert [call.response.status for call in calls] == [200] * 3
    scripted(chats_only(refuses=refuses_everything), port=vacant)
    assert [gathered(named_events(call)).text for call in calls] == ["fine"] * 3
    gateway.wait_for_status(in_flight=0)
    assert (
        gateway.metric("lastword_requests_total", outcome="completed") == gateway.metric("lastword_requests_total") == 3
    )


@both_apis
@pytest.mark.parametrize("status", [400, 200], ids=["status", "event"])
def test_wrap_leaves_out_a_budget_that_its_engine_refuses(wrap: Wrap, path: str, status: int) -> None:
    server = wrap(steered(refuses=["thinking_token_budget"], refusal_status=status))
    assert ask(server, path, request(path, stream=True) | budget(path, 1024)).output_tokens == 4
    assert set(refused(server)) == {"thinking_token_budget"}


@both_apis
@pytest.mark.parametrize(("level", "nearest"), [("xhigh", "high"), ("max", "high"), ("minimal", "low")])
def test_an_effort_that_the_model_lacks_becomes_the_nearest(pair: Pair, path: str, level: str, nearest: str) -> None:
    gateway = pair.answers(chats_only(refuses=lambda it: no_effort(level) if it["reasoning_effort"] == level else None))
    ask(gateway, path, request(path) | effort(path, level))
    assert [chat["reasoning_effort"] for chat in pair.chats] == [level, nearest]


@both_apis
def test_a_misspelt_effort_is_the_clients_to_hear_of(pair: Pair, path: str) -> None:
    gateway = pair.answers(chats_only(refuses=lambda it: no_effort("hihg") if "reasoning_effort" in it else None))
    status, error = error_of(gateway.send(path, request(path) | effort(path, "hihg")))
    assert (status, "hihg" in error["message"]) == (400, True)


@both_apis
def test_a_refusal_that_nothing_mends_reaches_the_client_after_a_few_tries(pair: Pair, path: str) -> None:
    gateway, headers = pair.answers(chats_only(refuses=lambda _: refusal("top_k is too low", "top_k"))), named_request()
    status, error = error_of(gateway.send(path, demanding(path), headers))
    assert (status, error["message"]) == (400, "top_k is too low")
    assert len(pair.engine.posts) <= 4
    assert "lost" not in log_line(gateway, headers)


@both_apis
def test_the_clients_limit_holds_if_it_fits_once_the_images_are_gone(pair: Pair, path: str) -> None:
    def refuses(chat: Json) -> tuple[int, object] | None:
        has_image = any(isinstance(message["content"], list) for message in chat["messages"])
        return (NO_ROOM if "max_tokens" in chat else NO_IMAGE) if has_image else None

    ask(pair.answers(chats_only(refuses=refuses)), path, too_much_for_sim(path))
    assert pair.chats[-1]["max_tokens"] == 32000


@both_apis
def test_an_answer_to_a_fitted_chat_survives_a_kill(serve: Serve, front: Front, path: str) -> None:
    pods = [serve(devices="sim:5ms", max_model_len=400) for _ in range(2)]
    gateway, body = front(*pods), too_much_for_sim(path, stream=True)
    events = named_events(gateway.send(path, body))
    had = read_until(events, "text_delta" if path == MESSAGES else "response.output_text.delta", 3)
    holder(pods).process.kill()
    moved = gathered([*had, *events])
    assert (moved.text, moved.prompt_tokens + moved.output_tokens) == (ask(gateway, path, body).text, 400)


@pytest.mark.parametrize("through_gateway", [False, True], ids=["serve", "gateway"])
def test_a_stored_response_to_a_fitted_chat_goes_on_from_the_store(
    serve: Serve, front: Front, through_gateway: bool
) -> None:
    pod = serve(devices="sim:5ms", max_model_len=400)
    server, body = front(pod) if through_gateway else pod, too_much_for_sim(RESPONSES, stream=True)
    call = server.send(RESPONSES, body)
    had = read_until(named_events(call), "response.output_text.delta", 3)
    call.close()
    server.wait_for_status(in_flight=0)
    assert gathered([*had, *rest_of(server, had)]).text == ask(server, RESPONSES, body).text


@pytest.mark.slow
def test_a_resume_string_continues_a_fitted_chat_through_two_cuts(serve: Serve) -> None:
    other = serve(max_model_len=1500)
    for_cuts = [serve(devices="sim:10ms", max_model_len=1500, grace_period=3) for _ in range(2)]
    bodies = {
        path: too_much_for_sim(path, store=False) if path == RESPONSES else too_much_for_sim(path)
        for path in (MESSAGES, RESPONSES)
    }
    strings: dict[str, str] = {}
    for server in for_cuts:
        calls = {
            path: server.send(path, body | ({"resume": strings[path]} if path in strings else {}))
            for path, body in bodies.items()
        }
        server.wait_for_status(in_flight=2)
        server.process.terminate()
        strings = {path: error_of(call)[1]["resume"] for path, call in calls.items()}
    for path, body in bodies.items():
        assert strings[path].startswith("lwf1")
        assert ask(other, path, body | {"resume": strings[path]}).text == ask(other, path, body).text


@both_apis
@pytest.mark.parametrize("string", ["lwf1", "lwf1m.x", "lwf1z.x", "lwf1" + "t" * 40 + ".x", "lwf1m.lwf1m.x"])
def test_a_damaged_resume_string_is_refused(sim: Server, path: str, string: str) -> None:
    status, error = error_of(sim.send(path, request(path, resume=string)))
    assert (status, "resume" in error["message"]) == (400, True)


def turns(count: int) -> list[Json]:
    pairs = ([user(f"Question {at}. " + "x" * 1000), assistant(f"Answer {at}.")] for at in range(count))
    return [*(turn for both in pairs for turn in both), user("And now?")]


@whole_and_streamed
def test_truncation_drops_the_oldest_turns_until_the_rest_fits(any_command: Server, stream: bool) -> None:
    body = request(RESPONSES, *turns(20), system="Be brief.", seed=7, stream=stream)
    cut = ask(any_command, RESPONSES, body | {"truncation": "auto"})
    kept = ask(any_command, RESPONSES, body | {"input": turns(20)[2 * 15 :]})
    assert (cut.text, cut.prompt_tokens, cut.output_tokens) == (kept.text, kept.prompt_tokens, 4)


def test_truncation_keeps_a_history_that_fits_when_only_the_limit_is_too_large(serve: Serve) -> None:
    server, history = serve(max_model_len=200), [user("I am Ada."), assistant("Hello."), user("Who am I?")]
    body = request(RESPONSES, *history, limit=32000)
    expected = ask(server, RESPONSES, body).prompt_tokens
    assert ask(server, RESPONSES, body | {"truncation": "auto"}).prompt_tokens == expected
