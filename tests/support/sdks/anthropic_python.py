"""A streamed tool round with the Anthropic SDK."""

import json
import sys

import anthropic

model, question, weather = sys.argv[1:]
client = anthropic.Anthropic()
schema = {"type": "object", "properties": {"city": {"enum": ["Paris", "Tokyo"]}}, "required": ["city"]}
# So small a model makes up arguments unless the schema is closed, and vLLM enforces it only for a strict tool.
schema["additionalProperties"] = False
tool = {"name": "get_weather", "description": "Get the weather in a city.", "input_schema": schema, "strict": True}
usual = {"model": model, "tools": [tool], "max_tokens": 80}

messages = [{"role": "user", "content": question}]
with client.messages.stream(messages=messages, tool_choice={"type": "any"}, **usual) as stream:
    asked = stream.get_final_message()
assert asked.stop_reason == "tool_use", asked
calls = [block for block in asked.content if block.type == "tool_use"]

results = [{"type": "tool_result", "tool_use_id": call.id, "content": weather} for call in calls]
messages += [{"role": "assistant", "content": asked.content}, {"role": "user", "content": results}]
with client.messages.stream(messages=messages, **usual) as stream:
    pieces, text = list(stream.text_stream), stream.get_final_text()

print(json.dumps({"cities": [call.input["city"] for call in calls], "pieces": pieces, "text": text}))
