"""An answer continues on another server from its resume string, and the string is treated as input."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from lastword_check import gather
from support import REAL_MODEL, ROOT, Front, Json, Serve, Server, completion, serving, text_of, undisturbed
from support.cuts import RESUMABLE, assert_resumes_at_every_token, by_choice, cuts, events
from support.readers import prompt_tokens

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
FIRST_WORD, END = 256, 304


@pytest.fixture(scope="module")
def other() -> Iterator[Server]:
    with serving(devices="sim:0ms") as server:
        yield server


def spelling(text: str) -> Json:
    """Makes sim draw the bytes of this text, in any order."""
    return {"logit_bias": {str(byte): 100 for byte in text.encode()}}


def cut_off(server: Server) -> None:
    server.process.send_signal(signal.SIGINT)
    server.wait_for_log("Shutdown initiated")
    server.process.send_signal(signal.SIGINT)


@pytest.mark.parametrize("seed", range(40))
def test_a_cut_at_any_token_changes_nothing(sim: Server, other: Server, seed: int) -> None:
    choose = random.Random(seed).choice
    path, prompt = choose([(COMPLETIONS, {"prompt": "the", "echo": choose([True, False])}), (CHAT, {})])
    body = {"messages": [{"role": "user", "content": "the"}], **prompt, "max_tokens": 24}
    body |= choose([spelling("🌊é"), spelling("STOP!"), {"logit_bias": {str(END): 62}}, {}])
    body |= {
        "seed": seed,
        "stream": choose([True, True, False]),
        "stream_options": {"include_usage": True},
        "stop": choose([None, ["STO", "P!S"], "é", ["r s", " the"]]),
        "n": choose([1, 1, 2]),
        "min_tokens": choose([0, 6]),
        "frequency_penalty": choose([0, 1.5]),
        "presence_penalty": choose([0, 0.5]),
        "repetition_penalty": choose([1, 1.1]),
        "return_token_ids": choose([False, False, True]),
        "logprobs": choose([None, None, 2]),
    }
    assert assert_resumes_at_every_token(sim, other, path, body)[-1]["usage"]["completion_tokens"] > 0


def test_a_request_with_no_seed_continues_with_the_one_that_it_was_given(sim: Server, other: Server) -> None:
    assert len(assert_resumes_at_every_token(sim, other, COMPLETIONS, completion(12, seed=None))) == 12


@pytest.mark.parametrize(
    ("headers", "outcome", "status"), [({}, "dropped", 3), ({"Lastword-Resume": "1"}, "handed_off", 0)]
)
def test_a_shutdown_hands_back_a_string(
    serve: Serve, other: Server, headers: dict[str, str], outcome: str, status: int
) -> None:
    server = serve(devices="sim:5ms")
    streamed, whole = completion(5000), completion(5000, stream=False)
    calls = [server.send(COMPLETIONS, body, headers) for body in (whole, streamed)]
    server.wait_for_status(in_flight=2)
    first = next(calls[1].chunks())
    cut_off(server)

    *had, last = map(json.loads, calls[1].events())
    rest = other.send(COMPLETIONS, streamed | {"resume": last["error"]["resume"]}).chunks()
    assert text_of([first, *had, *rest]) == undisturbed(other, whole)
    assert calls[0].response.status == 503
    finished = other.request("POST", COMPLETIONS, whole | {"resume": calls[0].reply().json()["error"]["resume"]}).json()
    assert (text_of([finished]), finished["usage"]["completion_tokens"]) == (undisturbed(other, whole), 5000)
    assert (server.wait_exit(), server.logs("Shutdown complete")[0][outcome]) == (status, 2)


def test_a_string_from_the_first_release_still_opens(other: Server) -> None:
    stored = json.loads((ROOT / "tests/stored/lw1.json").read_text())
    assert by_choice(list(other.send(COMPLETIONS, stored["request"]).chunks())) == by_choice(stored["rest"])


def test_the_strings_of_fitted_chats_from_an_earlier_release_still_open(serve: Serve, front: Front) -> None:
    """Between them they have every step of fitting. A string opens only if its steps still give the very same chat."""
    pod = serve(max_model_len=300)
    for server, sample in product((pod, front(pod)), json.loads((ROOT / "tests/stored/lwf1.json").read_text())):
        answer = server.ask("POST", sample["path"], sample["request"] | {"resume": sample["resume"]})
        (part,) = answer["output"][0]["content"] if "output" in answer else answer["content"]
        assert (part["text"], prompt_tokens(answer["usage"])) == (sample["text"], sample["prompt_tokens"])


def test_a_string_is_refused_unless_it_is_whole_and_for_this_request_and_model(sim: Server, serve: Serve) -> None:
    body = completion(8)
    string = "".join(part for part, _ in events(sim, COMPLETIONS, body)[:4])
    records = string.split(".")

    def answer(server: Server, resume: object, **changes: object) -> tuple[int, str]:
        reply = server.request("POST", COMPLETIONS, body | changes | {"resume": resume})
        return reply.status, reply.json()["error"]["message"] if reply.status != 200 else ""

    for damaged in (string[:-1], string + ".", ".".join(records[:2] + records[3:]), f"{string}.{records[-1]}", "lw1"):
        assert answer(sim, damaged) == (400, "resume is damaged: send it exactly as it came")
    for resume, cause in [("lw2." + string[4:], "later version"), ("a" * (13 << 20), "limit of 12 MiB"), (7, "string")]:
        status, message = answer(sim, resume)
        assert (status, cause in message) == (400, True)
    for change in ({"prompt": "another"}, {"max_tokens": 9}, {"stream": False}):
        assert "another request" in answer(sim, string, **change)[1]
    assert answer(serve(model="another"), string, model="sim")[0] == 409
    assert answer(sim, f" {string}\n", user="someone", top_p=None) == answer(sim, "") == (200, "")


def test_a_string_cannot_carry_an_answer_past_a_limit(sim: Server, serve: Serve) -> None:
    body = {"messages": [{"role": "user", "content": "the"}], "stream": True}
    string = "".join(part for part, _ in events(serve(max_model_len=64), CHAT, body))
    reply = serve(max_model_len=32).request("POST", CHAT, body | {"resume": string})
    assert (reply.status, reply.json()["error"]["code"]) == (400, "invalid_resume")


@pytest.mark.libtorch
def test_a_template_that_prints_the_date_keeps_it_and_other_weights_are_refused(serve: Serve, tmp_path: Path) -> None:
    source = snapshot_download(REAL_MODEL, allow_patterns=["*.json", "model.safetensors"])
    folder = Path(shutil.copytree(source, tmp_path / "model"))
    (folder / "chat_template.jinja").write_text("Today is {{ strftime_now('%d %b %Y') }}. {{ messages[0].content }}")
    body = {"messages": [{"role": "user", "content": "The date is"}], "max_tokens": 6, "return_token_ids": True}
    body |= {"stream": True}
    # These two clocks are never on the same day.
    east, west = (serve(model=folder, devices="cpu", env={"TZ": zone}) for zone in ("EAST-14", "WEST+12"))
    today = [events(server, CHAT, body)[0][1]["prompt_token_ids"] for server in (east, west)]
    assert today[0] != today[1]
    assert_resumes_at_every_token(east, west, CHAT, body)

    with (folder / "model.safetensors").open("r+b") as weights:
        weights.seek(-2, 2)
        weights.write(b"\0\0")
    string, _ = next(cuts(events(east, CHAT, body)))
    tuned = serve(model=folder, devices="cpu")
    assert tuned.request("POST", CHAT, body | {"resume": string}, RESUMABLE).status == 409


@pytest.mark.slow
def test_the_example_continues_with_the_openai_sdk(serve: Serve, other: Server) -> None:
    server = serve(devices="sim:50ms")
    line = [sys.executable, ROOT / "examples/resume.py", *(f"http://{it.api}/v1" for it in (server, other))]
    installed = os.environ | {"PYTHONPATH": str(ROOT / "client")}
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, env=installed) as example:
        begun = example.stdout.read(10)
        cut_off(server)
        assert len((begun + example.stdout.read()).split()) == 400
    assert (example.returncode, server.wait_exit()) == (0, 0)
    (report,) = server.logs("Shutdown complete")
    assert (report["handed_off"], report["dropped"]) == (1, 0)


def test_a_tool_call_continues_from_a_release_that_gave_calls_whole_and_from_one_that_streams_them(
    other: Server,
) -> None:
    stored = json.loads((ROOT / "tests/stored/lw1-calls.json").read_text())
    for cut in stored["cuts"]:
        rest = list(other.send(CHAT, stored["request"] | {"resume": cut["resume"]}).chunks())
        (choice,) = gather(cut["had"] + rest)["choices"].values()
        (call,) = choice["delta"]["tool_calls"].values()
        assert (len(call["id"]), call["function"], choice["finish_reason"]) == (9, stored["function"], "tool_calls")
