"""A streamed tool round with the OpenAI Agents SDK, which forces only the first call by itself."""

import asyncio
import json
import sys
from typing import Literal

from agents import Agent, ModelSettings, Runner, function_tool

model, question, weather = sys.argv[1:]
cities: list[str] = []


@function_tool
def get_weather(city: Literal["Paris", "Tokyo"]) -> str:
    """Get the weather in a city."""
    cities.append(city)
    return weather


async def main() -> None:
    settings = ModelSettings(tool_choice="required", max_tokens=80)
    # It takes whatever comes before the first slash for the provider.
    agent = Agent("Forecaster", model=f"openai/{model}", tools=[get_weather], model_settings=settings)
    run = Runner.run_streamed(agent, question)
    events = [event.data async for event in run.stream_events() if event.type == "raw_response_event"]
    pieces = [event.delta for event in events if event.type == "response.output_text.delta"]
    print(json.dumps({"cities": cities, "pieces": pieces, "text": run.final_output}))


asyncio.run(main())
