"""What every route's JSON has in common, errors included."""

import json
import random
from typing import Any

Json = dict[str, Any]

VERSION = "0.35.0"
DONE = "data: [DONE]\n\n"
# A proxy that drops fields that it does not know, or writes numbers anew, changes this text.
TAIL = ',"x_unknown":1.10}'
ERROR_TYPES = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError", 503: "ServiceUnavailableError"}

compact = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode


def marked(body: Json) -> str:
    return compact(body)[:-1] + TAIL


def random_id(prefix: str) -> str:
    return f"{prefix}{random.getrandbits(64):016x}"


class Refusal(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        self.status = status
        self.error = {"error": {"message": message, "type": ERROR_TYPES[status], "param": param, "code": status}}

    def body(self) -> str:
        return compact(self.error)

    def event(self) -> str:
        return f"data: {self.body()}\n\n"


class LateRefusal(Refusal):
    """Found by the engine, when a stream's 200 has already gone."""


SERVER_ERROR = Refusal(500, "The server had an error while processing your request.")
DRAINING = Refusal(500, "cannot schedule new futures after shutdown")
