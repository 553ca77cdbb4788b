"""The requests that only ask for the text of ids. They are answered at once."""

import json

from support.fakes.fake_vllm import model
from support.fakes.fake_vllm.shapes import Json, Refusal

MOST_IDS = 128


def answer(body: Json, chat: bool, reasons: bool) -> Json | None:
    """The one choice of the response, if it is such a request."""
    if chat and body.get("logprob_token_ids"):
        return tokens_by_id(body["logprob_token_ids"])
    if body.get("echo") and body.get("max_tokens") == 0 and model.are_tokens(body["prompt"]):
        return {"text": model.spell_with_names(body["prompt"]).decode(errors="replace")}
    if not chat and not body.get("stream") and (tag := (body.get("structured_outputs") or {}).get("structural_tag")):
        if reasons and "</think>" not in body["prompt"]:
            return {"text": "No grammar applies while the model reasons."}
        parts = json.loads(tag)["format"]["elements"]
        pieces = [model.WITH_NAMES[it["token"]] if it["type"] == "token" else it["value"].encode() for it in parts]
        return {"text": b"".join(pieces).decode(errors="replace")}
    return None


def tokens_by_id(ids: list[int]) -> Json:
    """vLLM gives no text for a token that ends inside a character."""
    if len(ids) > MOST_IDS:
        raise Refusal(400, f"Too many logprob_token_ids: {len(ids)}. The max is {MOST_IDS}.")
    drawn = model.WORDS[0]
    texts = [model.WITH_NAMES[it].decode(errors="replace") for it in dict.fromkeys([drawn, *ids])]
    entries = [{"token": "" if it.endswith("\ufffd") else it, "logprob": -1.0} for it in texts]
    return {"token_ids": [drawn], "logprobs": {"content": [entries[0] | {"top_logprobs": entries}]}}
