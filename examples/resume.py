"""Streams one answer, and continues it on the next server when one shuts down.

python examples/resume.py http://localhost:8000/v1 http://localhost:8010/v1
"""

import sys

from openai import APIError, OpenAI

resume = None
for url in sys.argv[1:]:
    client = OpenAI(base_url=url, api_key="unused")
    try:
        for chunk in client.chat.completions.create(
            model=client.models.list().data[0].id,
            messages=[{"role": "user", "content": "Tell me a long story."}],
            max_tokens=400,
            stream=True,
            extra_body={"resume": resume},
        ):
            print(chunk.choices[0].delta.content or "", end="", flush=True)
        break
    except APIError as error:
        if not (isinstance(error.body, dict) and "resume" in error.body):
            raise
        resume = error.body["resume"]
else:
    sys.exit("Every server shut down.")
