"""What each kind of request does on a tick."""

import time

from support.fakes.fake_vllm import model
from support.fakes.fake_vllm.answer import Answer
from support.fakes.fake_vllm.choice import Choice
from support.fakes.fake_vllm.engine import Job
from support.fakes.fake_vllm.shapes import DONE, Json, marked, random_id
from support.fakes.fake_vllm.wire import Connection


class Generation(Job):
    """A completion or a chat. `given` is the output that the plug-in takes as already chosen, for each choice."""

    def __init__(
        self, connection: Connection, answer: Answer, given: list[list[int]], prefill: float, warm_up: bool
    ) -> None:
        params = answer.params
        super().__init__(connection, params.stream, sum(map(len, params.prompts + given)), prefill)
        self.answer, self.warm_up = answer, warm_up
        self.choices = [Choice(params, index) for index in range(len(given))]
        # A bad token is refused here, before any chunk is sent.
        self.pieces = [[choice.replay(token) for token in given[choice.index]] for choice in self.choices]
        if warm_up:
            for choice in self.choices:
                self.pieces[choice.index].clear()
                choice.length, choice.held, choice.finish_reason, choice.stop_reason = 0, "", None, None
        self.running = [choice for choice in self.choices if not choice.finish_reason]
        self.sequences = len(self.running)
        self.opening = answer.opening(self.choices) if self.stream else ""

    def replay(self) -> None:
        if any(self.pieces):
            replayed = [(choice, piece) for choice in self.choices for piece in self.pieces[choice.index]]
            self.deliver("".join([self.answer.chunk(*each) for each in replayed]) if self.stream else "")

    def step(self) -> int:
        return self.advance("length" if self.warm_up else None)

    def abort(self) -> None:
        self.advance("abort")

    def advance(self, end: str | None) -> int:
        chunks = ""
        generated = self.sequences
        for choice in self.running:
            piece = choice.generate(end)
            if self.stream:
                chunks += self.answer.chunk(choice, piece)
            else:
                self.pieces[choice.index].append(piece)
            if piece.finish_reason:
                self.sequences -= 1
        if self.sequences < generated:
            self.running = [choice for choice in self.running if not choice.finish_reason]
        self.deliver(chunks)
        return generated

    def deliver(self, chunks: str) -> None:
        chunks, self.opening = self.opening + chunks, ""
        if self.sequences:
            self.connection.send(chunks)
        elif self.stream:
            self.connection.end_stream(chunks + self.answer.closing(self.choices) + DONE)
        else:
            self.connection.respond(200, marked(self.answer.whole(self.choices, self.pieces)))


class Embedding(Job):
    """Takes a step for each word of its input."""

    def __init__(self, connection: Connection, inputs: list[str], model_name: str, weights: str) -> None:
        self.steps_left = words = max(sum(len(text.split()) for text in inputs), 1)
        super().__init__(connection, stream=False, prompt_tokens=words, prefill=0)
        vectors = [[model.digest(weights, text, at) % 2048 / 1024 - 1 for at in range(8)] for text in inputs]
        self.response = {
            "id": random_id("embd-"),
            "object": "list",
            "created": int(time.time()),
            "model": model_name,
            "data": [{"index": at, "object": "embedding", "embedding": vector} for at, vector in enumerate(vectors)],
            "usage": {"prompt_tokens": words, "total_tokens": words, "completion_tokens": 0},
        }

    def step(self) -> int:
        self.steps_left -= 1
        if not self.steps_left:
            self.sequences = 0
            self.connection.respond(200, marked(self.response))
        return 0


class NamedEvents(Job):
    """The outline of a stream of /v1/responses: an event for each step, and no `[DONE]`."""

    def __init__(self, connection: Connection, prompt: list[int], model_name: str, length: int) -> None:
        super().__init__(connection, stream=True, prompt_tokens=len(prompt), prefill=0)
        response = {"id": random_id("resp_"), "created_at": int(time.time()), "model": model_name, "object": "response"}
        place = {"content_index": 0, "item_id": random_id("msg_"), "logprobs": [], "output_index": 0}
        seed = model.digest(prompt)
        words = [model.spell([model.WORDS[model.digest(seed, at) % len(model.WORDS)]]).decode() for at in range(length)]
        self.events: list[tuple[str, Json]] = [
            ("response.created", {"response": response | {"status": "in_progress"}}),
            *[("response.output_text.delta", place | {"delta": word}) for word in words],
            ("response.output_text.done", place | {"text": "".join(words)}),
            ("response.completed", {"response": response | {"status": "completed"}}),
        ]
        self.sent = 0

    def step(self) -> int:
        name, fields = self.events[self.sent]
        data = marked(fields | {"sequence_number": self.sent, "type": name})
        self.connection.send(f"event: {name}\ndata: {data}\n\n")
        self.sent += 1
        if self.sent == len(self.events):
            self.sequences = 0
            self.connection.end_stream()
        return 1
