"""Each sampling field changes the answer as OpenAI and vLLM say. The stand-in's 48 words have logits from 0 to 4."""

from collections import Counter

import pytest

from support import Json, Serve, Server

WORDS = 48


def choose(server: Server, **fields: object) -> Json:
    request = {"model": "sim", "prompt": "the last word", "max_tokens": 24} | fields
    if not fields.get("stream"):
        return server.request("POST", "/v1/completions", request).json()["choices"][0]
    choices = [chunk["choices"][0] for chunk in server.send("/v1/completions", request).chunks()]
    return choices[-1] | {"text": "".join(choice["text"] for choice in choices)}


def text(server: Server, **fields: object) -> str:
    return choose(server, **fields)["text"]


def first_words(server: Server, **fields: object) -> set[str]:
    return {text(server, max_tokens=1, seed=seed, **fields) for seed in range(60)}


def spread(answer: str) -> int:
    """How many more times the commonest word is used than the rarest."""
    counts = Counter(answer.split())
    assert len(counts) == WORDS
    return max(counts.values()) - min(counts.values())


def test_a_seed_fixes_the_answer(sim: Server) -> None:
    assert text(sim, seed=1) == text(sim, seed=1) != text(sim, seed=2)


def test_requests_with_no_seed_differ(sim: Server) -> None:
    assert text(sim) != text(sim)


def test_a_seeded_answer_is_the_same_in_a_batch_through_preemptions_on_another_server(
    sim: Server, serve: Serve
) -> None:
    fields = {"max_tokens": 80, "frequency_penalty": 0.5, "top_p": 0.9}
    cramped = serve(devices="sim:3ms", kv_cache_tokens=128, max_model_len=128)
    request = {"model": "sim", "prompt": "the last word"} | fields
    calls = [cramped.send("/v1/completions", request | {"seed": seed}) for seed in range(4)]

    answers = [call.reply().json()["choices"][0]["text"] for call in calls]
    assert answers == [text(sim, seed=seed, **fields) for seed in range(4)]
    assert cramped.metric("vllm:num_preemptions_total") > 0


@pytest.mark.parametrize("narrowest", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0.001}])
def test_the_narrowest_sampling_is_greedy_whatever_the_seed(sim: Server, narrowest: Json) -> None:
    assert text(sim, seed=1, **narrowest) == text(sim, seed=2, temperature=0)


def test_top_k_keeps_that_many_words(sim: Server) -> None:
    two, three = first_words(sim, top_k=2), first_words(sim, top_k=3)
    assert (len(two), len(three)) == (2, 3)
    assert two < three


@pytest.mark.parametrize("off", [0, -1])
def test_top_k_is_switched_off_as_in_vllm(sim: Server, off: int) -> None:
    assert text(sim, seed=1, top_k=off) == text(sim, seed=1)


def test_top_p_keeps_only_the_likeliest_words(sim: Server) -> None:
    nucleus = first_words(sim, top_p=0.25)
    assert 1 < len(nucleus) <= WORDS / 4
    assert nucleus == first_words(sim, top_k=len(nucleus))


def test_a_higher_temperature_gives_more_variety(sim: Server) -> None:
    assert len(first_words(sim, temperature=0.2)) < len(first_words(sim, temperature=2))


def test_the_frequency_penalty_grows_with_each_use(sim: Server) -> None:
    # Two more uses cost 4, which is the whole range of the logits.
    assert spread(text(sim, temperature=0, max_tokens=400, frequency_penalty=2)) <= 2


def test_the_presence_penalty_favours_new_words_and_is_paid_only_once(sim: Server) -> None:
    plain, penalised = (text(sim, temperature=0, max_tokens=400, presence_penalty=penalty) for penalty in (0, 2))
    assert len(set(plain.split()[:24])) < len(set(penalised.split()[:24])) == 24
    assert spread(penalised) > 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_across_tokens_ends_the_answer_before_it(sim: Server, stream: bool) -> None:
    whole = text(sim, seed=1)
    # It begins inside one token and ends inside another.
    stop = " ".join(whole.split()[5:9])[1:-1]
    for given in (stop, ["never said", stop]):
        choice = choose(sim, seed=1, stop=given, stream=stream)
        assert (choice["text"], choice["finish_reason"]) == (whole[: whole.index(stop)], "stop")


@pytest.mark.parametrize("stream", [False, True])
def test_text_held_back_for_a_stop_string_that_never_comes_is_delivered(sim: Server, stream: bool) -> None:
    whole = text(sim, seed=1)
    choice = choose(sim, seed=1, stop=[whole[10:20] + "!", whole[-10:] + "!"], stream=stream)
    assert (choice["text"], choice["finish_reason"]) == (whole, "length")
