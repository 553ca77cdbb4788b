"""A streamed tool round with LangChain and either provider, in which the client keeps the history."""

import json
import operator
import sys
from functools import reduce

from langchain_core.messages import HumanMessage
from langchain_core.tools import tool

model, question, weather, provider = sys.argv[1:]


@tool
def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return weather


if provider == "anthropic":
    from langchain_anthropic import ChatAnthropic

    chat = ChatAnthropic(model=model, max_tokens=80)
else:
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(model=model, max_tokens=80, use_responses_api=True, store=False, reasoning={"summary": "auto"})
agent = chat.bind_tools([get_weather])

messages = [HumanMessage(question)]
asked = reduce(operator.add, agent.stream(messages))
messages += [asked, *map(get_weather.invoke, asked.tool_calls)]
answer = reduce(operator.add, agent.stream(messages))

reasoning = "".join(block.get("reasoning", "") for block in asked.content_blocks)
print(json.dumps({"reasoning": reasoning, "text": answer.text}))
