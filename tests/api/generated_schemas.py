"""The schemas that real Pydantic writes for everyday types. Zod's come from `sdks/zod_schemas.mjs`."""

import datetime
import decimal
import enum
import fractions
import ipaddress
import pathlib
import re
import uuid
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
from pydantic import BaseModel, Field

from support import Json


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


class Tree(BaseModel):
    name: str
    children: list["Tree"] = Field(max_length=2)


class Point(NamedTuple):
    x: int
    y: int


TYPES: dict[str, Any] = {
    "str": Annotated[str, Field(min_length=1, max_length=20, description="A name", examples=["a"], deprecated=True)],
    "pattern": Annotated[str, Field(pattern=r"^\d{3}-\w+$")],
    "int": Annotated[int, Field(gt=0, le=100, multiple_of=5)],
    "int64": Annotated[int, Field(ge=-(2**63), le=2**63 - 1)],
    "uint64": Annotated[int, Field(ge=0, le=2**64 - 1)],
    "float": Annotated[float, Field(ge=0, lt=1)],
    "bytes": bytes,
    "base64": pydantic.Base64Str,
    "decimal": decimal.Decimal,
    "money": Annotated[decimal.Decimal, Field(max_digits=6, decimal_places=2)],
    "fraction": fractions.Fraction,
    "date": datetime.date,
    "time": datetime.time,
    "datetime": datetime.datetime,
    "timedelta": datetime.timedelta,
    "uuid": uuid.UUID,
    "uuid4": pydantic.UUID4,
    "path": pathlib.Path,
    "url": pydantic.HttpUrl,
    "any url": pydantic.AnyUrl,
    "secret": pydantic.SecretStr,
    "ipv4": ipaddress.IPv4Address,
    "any address": pydantic.IPvAnyAddress,
    "network": ipaddress.IPv4Network,
    "regex": re.Pattern,
    "json": pydantic.Json[list[int]],
    "json value": pydantic.JsonValue,
    "any": Any,
    "enum": Colour,
    "literal": Literal["a", 1, None],
    "optional": int | None,
    "union": Annotated[Cat | Dog, Field(discriminator="kind")],
    "list": Annotated[list[bool], Field(min_length=1)],
    "tuple": tuple[str, int],
    "named tuple": Point,
    "dict": dict[str, float],
    "dict of any": dict[str, Any],
    "dict by int": dict[int, bool],
    "dict by enum": dict[Colour, bool],
    "dict by literal": dict[Literal["a", "b"], bool],
    "dict by pattern": dict[Annotated[str, Field(pattern="^[a-z]+$")], bool],
    "dict by length": dict[Annotated[str, Field(min_length=1, max_length=5)], bool],
    "dict by uuid": dict[uuid.UUID, bool],
    "dict by date": dict[datetime.date, bool],
    "dict with a size": Annotated[dict[str, bool], Field(min_length=1, max_length=3)],
    "recursive": Tree,
}


def of_pydantic() -> dict[str, Json]:
    models = {name: pydantic.create_model("Holder", v=(kind, ...)) for name, kind in TYPES.items()}
    modes = ("validation", "serialization")
    return {f"{name} {mode}": model.model_json_schema(mode=mode) for name, model in models.items() for mode in modes}
