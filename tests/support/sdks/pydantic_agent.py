"""A streamed tool round with pydantic-ai."""

import asyncio
import json
import sys
from typing import Literal

from pydantic_ai import Agent, ModelSettings, RunContext

model, question, weather = sys.argv[1:]
cities: list[str] = []


def get_weather(city: Literal["Paris", "Tokyo"]) -> str:
    """Get the weather in a city."""
    cities.append(city)
    return weather


def settings(_: RunContext[None]) -> ModelSettings:
    return ModelSettings(max_tokens=80) if cities else ModelSettings(max_tokens=80, tool_choice="required")


async def main() -> None:
    async with Agent(f"openai:{model}", tools=[get_weather], model_settings=settings).run_stream(question) as run:
        pieces = [piece async for piece in run.stream_text(delta=True, debounce_by=None)]
        print(json.dumps({"cities": cities, "pieces": pieces, "text": await run.get_output()}))


asyncio.run(main())
