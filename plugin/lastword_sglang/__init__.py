"""Lets an SGLang request begin with output tokens that another replica chose, and a chat's stream tell its token ids.

The request carries `custom_params: {"lastword_tokens": "[[ids of choice 0], [ids of choice 1]]"}`. The scheduler treats
them as it treats a retracted request's tokens: they cost one prefill, and count as output. The front end passes them to
its parsers one by one, so the stream is the one that an uncut run would give. Its ids have vLLM's shape.

The plug-in wraps private methods. If they are not as expected it changes nothing. SGLang's own registry of hooks is not
used, because it leaves the others on when one fails.
"""

import logging

from lastword_patches import Misfit, Patches

OLDEST = (1, 0, 1)
TOKENS = "lastword_tokens"
log = logging.getLogger("sglang.lastword")


def register() -> None:
    """SGLang calls this in each of its processes."""
    patches = Patches()
    try:
        check_version()
        from . import front_end, scheduler

        scheduler.install(patches)
        front_end.install(patches)
    except Exception as error:
        patches.undo()
        log.warning(
            "The lastword plug-in is off, because it does not fit this SGLang: %s: %s", type(error).__name__, error
        )


def check_version() -> None:
    from packaging.version import Version
    from sglang.srt.environ import envs
    from sglang.version import __version__

    if Version(__version__).release < OLDEST:
        raise Misfit(f"it is {__version__}, and the plug-in needs {'.'.join(map(str, OLDEST))} or later")
    # That front end would give every choice the first one's tokens.
    if envs.SGLANG_RUST_SERVER.get():
        raise Misfit("it uses the Rust front end")
