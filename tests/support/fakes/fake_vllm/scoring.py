"""A completion with `echo`, which scores its prompt. Like a real model, this one expects a text to repeat itself."""

from support.fakes.fake_vllm import model
from support.fakes.fake_vllm.answer import TextAnswer, token_text, usage
from support.fakes.fake_vllm.engine import Job
from support.fakes.fake_vllm.shapes import marked
from support.fakes.fake_vllm.wire import Connection

# So many tokens must have come before in the same order for the next to be expected.
MATCH = 8
SURE, GARBAGE = -0.01, -10.0


class Scoring(Job):
    """It takes one step. With shuffled weights it expects nothing. llama-server echoes nothing."""

    def __init__(self, connection: Connection, answer: TextAnswer, is_shuffled: bool, echoes: bool) -> None:
        asked = answer.params
        tokens, given = list(asked.prompts[-1]), len(asked.prompts[-1])
        super().__init__(connection, stream=False, prompt_tokens=given, prefill=0)
        context, scores = asked.context([], asked.reasons, asked.weights), []
        followers: dict[tuple[int, ...], int] = {}
        for at in range(given + asked.max_tokens):
            before = tuple(tokens[max(at - MATCH, 0) : at])
            expected = None if is_shuffled else followers.get(before)
            if at >= given:
                tokens.append(model.WORDS[at % len(model.WORDS)] if expected is None else expected)
            scores.append(SURE if tokens[at] == expected else context.score(tokens[at]) + GARBAGE * is_shuffled)
            followers[before] = tokens[at]
            context.append(tokens[at])
        start = 0 if echoes else given
        logprobs = {"tokens": [*map(token_text, tokens[start:])], "token_logprobs": [None, *scores[1:]][start:]}
        text = model.spell(tokens[start:]).decode(errors="replace")
        # Of several prompts, only the last is scored. A census reads no other.
        choice = {"text": text, "logprobs": logprobs, "finish_reason": "length"}
        choices = [{"index": index} | choice for index in range(len(asked.prompts))]
        self.response = answer.head | {"choices": choices, "usage": usage(given, asked.max_tokens)}
        self.new_tokens = asked.max_tokens

    def step(self) -> int:
        self.sequences = 0
        self.connection.respond(200, marked(self.response))
        return self.new_tokens
