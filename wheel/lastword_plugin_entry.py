"""What an engine loads from the wheel. The plug-ins come unasked with the programs, so they need a way to stay off."""

import os


def is_wanted() -> bool:
    # `lastword wrap --no-plugin` sets this for its engine.
    return os.environ.get("LASTWORD_NO_PLUGIN") != "true"


def for_vllm() -> None:
    if is_wanted():
        import lastword_vllm

        lastword_vllm.register()


def for_sglang() -> None:
    if is_wanted():
        import lastword_sglang

        lastword_sglang.register()
