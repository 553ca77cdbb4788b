"""What vLLM loads from the wheel. The plug-in comes unasked with the programs, so it needs a way to stay off."""

import os


def register() -> None:
    # `lastword wrap --no-plugin` sets this for its engine.
    if os.environ.get("LASTWORD_NO_PLUGIN") != "true":
        import lastword_vllm

        lastword_vllm.register()
