"""Lets a vLLM request begin with output tokens that another replica chose.

The request carries `vllm_xargs: {"lastword_tokens": "[[ids of choice 0], [ids of choice 1]]"}`. The engine core treats
them as it treats a preempted request's tokens: they cost one prefill, and count as output. The front end replays them
through its own detokenizer and parsers, so the stream is the one that an uncut run would give.

vLLM has no public hook for this, so the plug-in wraps private methods. If they are not as expected it changes nothing.
"""

import logging
import os

from lastword_patches import Misfit, Patches

# Earlier releases have a second model runner, which passes over the output of a request that it has not seen.
OLDEST = (0, 35)
# Under vLLM's own logger, which is the one that has a handler.
log = logging.getLogger("vllm.lastword")


def register() -> None:
    """vLLM calls this in each of its processes."""
    patches = Patches()
    try:
        check_version()
        from . import core, fit, front_end

        core.install(patches)
        front_end.install(patches)
        fit.try_out()
    except Exception as error:
        patches.undo()
        log.warning(
            "The lastword plug-in is off, because it does not fit this vLLM: %s: %s", type(error).__name__, error
        )


def check_version() -> None:
    import vllm
    from packaging.version import Version

    # That front end would pass a client's tokens to the engine core unchecked. With `auto`, vLLM sees that a plug-in is
    # installed and takes the Python one.
    if os.environ.get("VLLM_USE_RUST_FRONTEND", "0").strip().lower() not in ("0", "auto"):
        raise Misfit("it uses the Rust front end")
    if Version(vllm.__version__).release < OLDEST:
        raise Misfit(f"it is {vllm.__version__}, and the plug-in needs {OLDEST[0]}.{OLDEST[1]} or later")
