"""What the scripted model writes: formats that SmolLM2 cannot. Each list is a choice, drawn anew each time."""

Script = list[str | list[str]]

THOUGHT: Script = [
    ["Okay", "Well", "Hmm"],
    ", the user asks about ",
    ["Rome", "Oslo 🐈", "灯台"],
    ".\n\nIf a < b then ",
    ["I look", "we check", "one asks"],
    " it up.",
]
PROSE: Script = [["Let me", "I shall", "We will"], " see.\n\n    It is ", ["near 🐈", "far", "<b>lit</b>"], "."]
PERSON: Script = ['{"name": "', ["Ann Lee", "Bo 🐈", "Cy"], '", "age": ', ["30", "41", "97"], "}"]
THINKING: Script = ["<think>\n", *THOUGHT, "\n</think>"]
JSON_CALL: Script = ['<tool_call>\n{"name": "note", "arguments": ', *PERSON, "}\n</tool_call>"]
XML_CALL: Script = [
    "<tool_call>\n<function=note>\n<parameter=name>\n",
    ["Ann Lee", "Bo 🐈", "Cy"],
    "\n</parameter>\n<parameter=age>\n",
    ["30", "41", "97"],
    "\n</parameter>\n</function>\n</tool_call>",
]
ANALYSIS: Script = ["<|channel|>analysis<|message|>", *THOUGHT, "<|end|><|start|>assistant<|channel|>"]
HARMONY_CALL: Script = ["commentary to=functions.note <|constrain|>json<|message|>", *PERSON, "<|call|>"]


def qwen(thinking: Script, call: Script) -> dict[str, Script]:
    return {
        "prose": [*thinking, "\n\n", *PROSE, "<|im_end|>"],
        "json": [*thinking, *PERSON, "<|im_end|>"],
        "call": [*thinking, ["\n\n", ""], *call, "<|im_end|>"],
        "calls": [*thinking, "\n\n", *PROSE, "\n\n", *call, "\n", *call, "<|im_end|>"],
    }


# By format, and then by the word that the user's message has in brackets.
SCRIPTS = {
    "qwen3": qwen(THINKING, JSON_CALL),
    # Its prompt opens the reasoning.
    "qwen3.5": qwen(THINKING[1:], XML_CALL),
    "gpt-oss": {
        "prose": [*ANALYSIS, "final<|message|>", *PROSE, "<|return|>"],
        "json": [*ANALYSIS, "final <|constrain|>json<|message|>", *PERSON, "<|return|>"],
        "call": [*ANALYSIS, *HARMONY_CALL],
        "calls": [*ANALYSIS, "commentary<|message|>", *PROSE, "<|end|><|start|>assistant<|channel|>", *HARMONY_CALL],
    },
}
