"""The chunks and the whole response of /v1/completions, and what the chat route shares with them."""

import time

from support.fakes.fake_vllm import model
from support.fakes.fake_vllm.choice import Choice, Piece
from support.fakes.fake_vllm.params import Params
from support.fakes.fake_vllm.shapes import TAIL, VERSION, Json, compact, random_id

FINGERPRINT = f"vllm-{VERSION}-0badc0de"
NO_TRANSFER = {"kv_transfer_params": None, "ec_transfer_params": None, "metrics": None}


class Answer:
    """Chunks are written as text, since encoding a dict for each token would halve the rate."""

    id_prefix = "cmpl-"
    chunk_object = whole_object = "text_completion"

    def __init__(self, params: Params, model_name: str) -> None:
        self.params = params
        self.head = {"id": random_id(self.id_prefix), "object": self.chunk_object, "created": int(time.time())}
        self.head["model"] = model_name
        self.chunk_head = f'data: {compact(self.head)[:-1]},"choices":['

    def opening(self, choices: list[Choice]) -> str:
        """What goes before the first token."""
        return ""

    def chunk(self, choice: Choice, piece: Piece) -> str:
        raise NotImplementedError

    def whole(self, choices: list[Choice], pieces: list[list[Piece]]) -> Json:
        raise NotImplementedError

    def running_usage(self, choice: Choice, generated: int) -> Json:
        return usage(len(choice.prompt), generated)

    def total_usage(self, choices: list[Choice]) -> Json:
        return usage(sum(map(len, self.params.prompts)), sum(choice.length for choice in choices))

    def frame(self, choice: Choice, piece: Piece, fields: str) -> str:
        more = ""
        if self.params.continuous_usage:
            more = f',"usage":{compact(self.running_usage(choice, piece.position + 1))}'
        elif piece.finish_reason and not self.params.include_usage:
            more = f',"system_fingerprint":"{FINGERPRINT}"'
        return f'{self.chunk_head}{{"index":{choice.index},{fields}}}]{more},"kv_transfer_params":null{TAIL}\n\n'

    def closing(self, choices: list[Choice]) -> str:
        if not self.params.include_usage:
            return ""
        total = compact(self.total_usage(choices))
        return f'{self.chunk_head}],"usage":{total},"system_fingerprint":"{FINGERPRINT}"{TAIL}\n\n'

    def envelope(self, choices: list[Choice], written: list[Json]) -> Json:
        return self.head | {
            "object": self.whole_object,
            "choices": written,
            "service_tier": None,
            "system_fingerprint": FINGERPRINT,
            "usage": self.total_usage(choices) | {"completion_tokens_details": None},
        }


class TextAnswer(Answer):
    def __init__(self, params: Params, model_name: str) -> None:
        super().__init__(params, model_name)
        self.text_offsets = [0] * (len(params.prompts) * params.n)

    def chunk(self, choice: Choice, piece: Piece) -> str:
        logprobs = "null" if self.params.top_logprobs is None else compact(self.logprobs(choice, [piece]))
        prompt_ids = ids = "null"
        if self.params.return_token_ids:
            prompt_ids, ids = "null" if piece.position else compact(choice.prompt), f"[{piece.token}]"
        ending = ending_of(choice, piece.finish_reason) if piece.finish_reason else UNFINISHED
        fields = f'"text":{compact(piece.text)},"logprobs":{logprobs},{ending},"prompt_token_ids":{prompt_ids}'
        return self.frame(choice, piece, f'{fields},"token_ids":{ids},"weight_versions":null')

    def whole(self, choices: list[Choice], pieces: list[list[Piece]]) -> Json:
        with_ids = self.params.return_token_ids
        written = [
            {
                "index": choice.index,
                "text": "".join(piece.text for piece in own),
                "logprobs": None if self.params.top_logprobs is None else self.logprobs(choice, own),
                "finish_reason": choice.finish_reason,
                "stop_reason": choice.stop_reason,
                "token_ids": [piece.token for piece in own] if with_ids else None,
                "prompt_logprobs": None,
                "prompt_token_ids": choice.prompt if with_ids else None,
                "routed_experts": None,
                "weight_versions": None,
            }
            for choice, own in zip(choices, pieces, strict=True)
        ]
        return self.envelope(choices, written) | NO_TRANSFER

    def logprobs(self, choice: Choice, pieces: list[Piece]) -> Json:
        tokens = [token_text(piece.token) for piece in pieces]
        offsets = []
        for piece in pieces:
            offsets.append(self.text_offsets[choice.index])
            self.text_offsets[choice.index] += len(piece.text)
        # The chosen token is always listed, even when no others are asked for.
        tops = [likeliest(piece, self.params.top_logprobs or 1) for piece in pieces]
        return {
            "text_offset": offsets,
            "token_logprobs": [piece.logprob for piece in pieces],
            "tokens": tokens,
            "top_logprobs": [{token_text(token): logprob for token, logprob in top} for top in tops],
        }


UNFINISHED = '"finish_reason":null,"stop_reason":null'


def ending_of(choice: Choice, finish_reason: str | None) -> str:
    return f'"finish_reason":{compact(finish_reason)},"stop_reason":{compact(choice.stop_reason)}'


def usage(prompt: int, generated: int) -> Json:
    return {"prompt_tokens": prompt, "total_tokens": prompt + generated, "completion_tokens": generated}


def token_text(token: int) -> str:
    return model.VOCABULARY[token].decode(errors="replace")


def likeliest(piece: Piece, count: int) -> list[tuple[int, float]]:
    ranked = [piece.token, *(token for token in model.WORDS[:count] if token != piece.token)]
    return [(token, piece.logprob - rank) for rank, token in enumerate(ranked[:count])]
