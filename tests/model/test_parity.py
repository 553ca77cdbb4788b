"""Greedy float32 answers of the real model equal transformers', token for token, however they are scheduled."""

import os
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import pytest
import torch
import transformers
from tokenizers import Tokenizer

from support import REAL_MODEL, Call, Json, Server, serving, wait_until
from support.fakes import checkpoints

MAX_TOKENS = 28
LOG = " ".join(
    f"On day {day} the keeper saw {thing} and wrote it down."
    for day, thing in enumerate(["a grey ship", "two seals", "fog on the water", "a broken mast", "nothing"] * 6, 1)
)


def chat(*turns: str, system: str | None = None) -> Json:
    messages = [{"role": ("user", "assistant")[at % 2], "content": turn} for at, turn in enumerate(turns)]
    return {"messages": ([{"role": "system", "content": system}] if system else []) + messages}


PROMPTS = {
    "ends-by-itself": chat("What is the capital of France?"),
    "long": chat(f"{LOG}\n\nSummarise the keeper's log."),
    "chinese": chat("请用中文写一首关于大海的诗。"),
    "russian-and-emoji": {"prompt": "Привет! 🌊🌊🌊 Сегодня море 🌊"},
    "multi-turn": chat("My name is Ada.", "Hello, Ada!", "Tell me a story about me.", system="You tell stories."),
    "code": {"prompt": "def fibonacci(n):\n    if n < 2:\n"},
}


@dataclass(frozen=True)
class Answer:
    prompt: list[int]
    tokens: list[int]
    text: str
    finish_reason: str


@pytest.fixture(scope="module")
def tokenizer() -> Any:
    return transformers.AutoTokenizer.from_pretrained(REAL_MODEL)


@pytest.fixture(scope="module")
def expected(tokenizer: Any) -> dict[str, Answer]:
    model = checkpoints.load(REAL_MODEL)

    def generate(request: Json) -> Answer:
        if "messages" in request:
            prompt = tokenizer.apply_chat_template(request["messages"], add_generation_prompt=True)["input_ids"]
        else:
            prompt = tokenizer.encode(request["prompt"])
        ids = torch.tensor([prompt])
        output = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=MAX_TOKENS)
        tokens = output[0, len(prompt) :].tolist()
        reason = "stop" if tokens[-1] == tokenizer.eos_token_id else "length"
        return Answer(prompt, tokens, tokenizer.decode(tokens, skip_special_tokens=True), reason)

    return {name: generate(request) for name, request in PROMPTS.items()}


real_model = partial(serving, REAL_MODEL, "cpu", dtype="float32")


@pytest.fixture(scope="module")
def server() -> Iterator[Server]:
    # With the prefix cache, only the first test would run each prompt's prefill.
    with real_model(no_prefix_cache=True) as server:
        yield server


def ask(server: Server, request: Json, **options: object) -> Call:
    greedy = {"model": REAL_MODEL, "temperature": 0, "max_tokens": MAX_TOKENS, "return_token_ids": True}
    return server.send(
        "/v1/chat/completions" if "messages" in request else "/v1/completions", greedy | request | options
    )


def answer_to(call: Call) -> Answer:
    """Joins a response of any kind: chat or completion, streamed or not."""
    streamed = call.response.headers.get_content_type() == "text/event-stream"
    bodies = list(call.chunks()) if streamed else [call.reply().json()]
    choices = [body["choices"][0] for body in bodies]
    messages = [choice.get("message") or choice.get("delta") or {"content": choice.get("text")} for choice in choices]
    return Answer(
        prompt=bodies[0].get("prompt_token_ids") or choices[0]["prompt_token_ids"],
        tokens=[token for choice in choices for token in choice.get("token_ids") or []],
        text="".join(message.get("content") or "" for message in messages),
        finish_reason=choices[-1]["finish_reason"],
    )


@pytest.mark.parametrize("name", PROMPTS)
def test_alone(server: Server, expected: dict[str, Answer], name: str) -> None:
    assert answer_to(ask(server, PROMPTS[name])) == expected[name]


def test_batched_and_streamed(server: Server, expected: dict[str, Answer]) -> None:
    calls = {name: ask(server, request, stream=True) for name, request in PROMPTS.items()}
    wait_until(lambda: server.metric("vllm:num_requests_running") > 2, "the requests to share a batch")
    assert {name: answer_to(call) for name, call in calls.items()} == expected


def test_with_prefill_in_chunks_and_again_from_the_prefix_cache(expected: dict[str, Answer]) -> None:
    # A prime, so that chunks end inside KV blocks.
    with real_model(max_num_batched_tokens=23) as server:
        for _ in ("computed", "cached"):
            calls = {name: ask(server, request) for name, request in PROMPTS.items()}
            assert {name: answer_to(call) for name, call in calls.items()} == expected


def test_after_a_preemption(expected: dict[str, Answer]) -> None:
    # The first two prompts fit the cache together, but not with their answers.
    names = ["chinese", "multi-turn", "ends-by-itself", "russian-and-emoji", "code"]
    with real_model(kv_cache_tokens=144, max_model_len=144, no_prefix_cache=True) as server:
        assert server.metric("vllm:num_preemptions_total") == 0
        # Which of them meet depends on the order and pace of their arrival, so the worker is handed all at once.
        (worker,) = server.children()
        os.kill(worker, signal.SIGSTOP)
        calls = []
        for name in names:
            calls.append(ask(server, PROMPTS[name], stream=True))
            server.wait_for_status(in_flight=len(calls))
        os.kill(worker, signal.SIGCONT)
        assert [answer_to(call) for call in calls] == [expected[name] for name in names]
        assert server.metric("vllm:num_preemptions_total") > 0


def test_ignore_eos_runs_past_the_end_token(server: Server, expected: dict[str, Answer]) -> None:
    ended = expected["ends-by-itself"]
    assert ended.finish_reason == "stop"
    usage = ask(server, PROMPTS["ends-by-itself"]).reply().json()["usage"]
    assert usage["completion_tokens"] == len(ended.tokens)

    length = len(ended.tokens) + 4
    answer = answer_to(ask(server, PROMPTS["ends-by-itself"], ignore_eos=True, max_tokens=length))
    assert (answer.tokens[:-4], len(answer.tokens), answer.finish_reason) == (ended.tokens, length, "length")


def test_a_limit_inside_a_character_gives_the_tokenizers_own_decode(
    server: Server, expected: dict[str, Answer], tokenizer: Any
) -> None:
    tokens = expected["russian-and-emoji"].tokens
    length = next(end for end in range(1, len(tokens)) if tokenizer.decode(tokens[:end]).endswith("\ufffd"))
    answer = answer_to(ask(server, PROMPTS["russian-and-emoji"], max_tokens=length, stream=True))
    assert answer.text == tokenizer.decode(tokens[:length])


def test_digits_are_split_as_the_tokenizer_file_says(server: Server) -> None:
    # transformers skips the file's Digits step, which shows on text like this. The model was trained with the file.
    text = "a  12"
    tokenizer = Tokenizer.from_file(transformers.utils.cached_file(REAL_MODEL, "tokenizer.json"))
    assert answer_to(ask(server, {"prompt": text}, max_tokens=1)).prompt == tokenizer.encode(text).ids
