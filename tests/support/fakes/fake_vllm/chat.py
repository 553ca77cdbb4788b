"""The chunks and the whole response of /v1/chat/completions, as a server with the hermes tool parser writes them."""

from support.fakes.fake_vllm import model
from support.fakes.fake_vllm.answer import NO_TRANSFER, Answer, ending_of, likeliest, token_text
from support.fakes.fake_vllm.choice import Choice, Kind, Piece
from support.fakes.fake_vllm.shapes import TAIL, Json, compact, random_id


class ChatAnswer(Answer):
    id_prefix = "chatcmpl-"
    chunk_object, whole_object = "chat.completion.chunk", "chat.completion"
    reasoning_field = "reasoning"

    def opening(self, choices: list[Choice]) -> str:
        ids = compact(self.params.prompts[0]) if self.params.return_token_ids else "null"
        role = '"delta":{"role":"assistant","content":""},"logprobs":null,"finish_reason":null'
        usage = f',"usage":{compact(self.running_usage(choices[0], 0))}' if self.params.continuous_usage else ""
        rest = f'{usage},"prompt_token_ids":{ids},"prompt_text":null{TAIL}\n\n'
        return "".join(f'{self.chunk_head}{{"index":{choice.index},{role}}}]{rest}' for choice in choices)

    def chunk(self, choice: Choice, piece: Piece) -> str:
        logprobs = ids = "null"
        # Ids and logprobs would give hidden reasoning away.
        if not self.params.hide_reasoning:
            if self.params.top_logprobs is not None:
                logprobs = compact(self.logprobs([piece]))
            if self.params.return_token_ids:
                ids = f"[{piece.token}]"
        delta = self.delta(piece)
        if piece.finish_reason:
            rest = f'{ending_of(choice, self.finish_reason(choice))},"token_ids":{ids},"weight_versions":null'
        elif delta == "{}" and logprobs == ids == "null":
            return ""
        else:
            rest = f'"finish_reason":null,"token_ids":{ids}'
        return self.frame(choice, piece, f'"delta":{delta},"logprobs":{logprobs},{rest}')

    def delta(self, piece: Piece) -> str:
        match piece.kind:
            case Kind.CONTENT if piece.text:
                return f'{{"content":{compact(piece.text)}}}'
            case Kind.REASONING if piece.text and not self.params.hide_reasoning:
                return f'{{"{self.reasoning_field}":{compact(piece.text)}}}'
            case Kind.TOOL_NAME:
                call = new_call() | {"index": 0, "function": {"name": self.params.tool}}
            case Kind.ARGUMENTS:
                call = {"index": 0, "function": {"arguments": piece.text}}
            case _:
                return "{}"
        return compact({"content": None, "tool_calls": [call]})

    def whole(self, choices: list[Choice], pieces: list[list[Piece]]) -> Json:
        shown = not self.params.hide_reasoning
        written = [
            {
                "index": choice.index,
                "message": self.message(own),
                "logprobs": self.logprobs(own) if shown and self.params.top_logprobs is not None else None,
                "finish_reason": self.finish_reason(choice),
                "stop_reason": choice.stop_reason,
                "token_ids": [piece.token for piece in own] if shown and self.params.return_token_ids else None,
                "routed_experts": None,
                "weight_versions": None,
            }
            for choice, own in zip(choices, pieces, strict=True)
        ]
        ids = self.params.prompts[0] if self.params.return_token_ids else None
        prompt = {"prompt_logprobs": None, "prompt_token_ids": ids, "prompt_text": None}
        return self.envelope(choices, written) | prompt | NO_TRANSFER

    def message(self, pieces: list[Piece]) -> Json:
        def text(kind: Kind) -> str:
            return "".join(piece.text for piece in pieces if piece.kind is kind)

        message: Json = {"role": "assistant", "content": text(Kind.CONTENT)}
        message |= {"refusal": None, "audio": None, "function_call": None}
        if any(piece.kind is Kind.TOOL_NAME for piece in pieces):
            function = {"name": self.params.tool, "arguments": text(Kind.ARGUMENTS)}
            message["tool_calls"] = [new_call() | {"function": function}]
        return message | {self.reasoning_field: None if self.params.hide_reasoning else text(Kind.REASONING) or None}

    def finish_reason(self, choice: Choice) -> str | None:
        """A call of a named tool ends with `stop`, as OpenAI's does."""
        called = choice.call_position is not None and not self.params.tool_is_named and choice.finish_reason == "stop"
        return "tool_calls" if called else choice.finish_reason

    def running_usage(self, choice: Choice, generated: int) -> Json:
        return super().running_usage(choice, generated) | {"completion_tokens_details": None}

    def logprobs(self, pieces: list[Piece]) -> Json:
        content = []
        for piece in pieces:
            top = [entry(*each) for each in likeliest(piece, self.params.top_logprobs or 0)]
            content.append(entry(piece.token, piece.logprob) | {"top_logprobs": top})
        return {"content": content}


def entry(token: int, logprob: float) -> Json:
    return {"token": token_text(token), "logprob": logprob, "bytes": list(model.VOCABULARY[token])}


def new_call() -> Json:
    return {"id": random_id("chatcmpl-tool-"), "type": "function"}
