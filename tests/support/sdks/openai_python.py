"""A streamed tool round with the OpenAI SDK, which leaves the history to the server."""

import json
import sys
from typing import Literal

import openai
from pydantic import BaseModel


class Weather(BaseModel):
    """Get the weather in a city."""

    city: Literal["Paris", "Tokyo"]


model, question, weather = sys.argv[1:]
client = openai.OpenAI()
usual = {"model": model, "tools": [openai.pydantic_function_tool(Weather, name="get_weather")], "max_output_tokens": 80}

with client.responses.stream(input=question, tool_choice="required", **usual) as stream:
    asked = stream.get_final_response()
calls = [item for item in asked.output if item.type == "function_call"]

results = [{"type": "function_call_output", "call_id": call.call_id, "output": weather} for call in calls]
with client.responses.stream(previous_response_id=asked.id, input=results, **usual) as stream:
    pieces = [event.delta for event in stream if event.type == "response.output_text.delta"]
    text = stream.get_final_response().output_text

print(json.dumps({"cities": [call.parsed_arguments.city for call in calls], "pieces": pieces, "text": text}))
