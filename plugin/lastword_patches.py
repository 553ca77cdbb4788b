"""What both plug-ins share: wrapping an engine's methods in a way that can be undone, and sharing its event loop."""

import functools
import inspect
import json
import os
import time
from collections.abc import Callable
from typing import Any

# A long replay gives the event loop back this often, so that other streams do not wait for it.
SLICE_SECONDS = 0.002


class Misfit(Exception):
    """This engine is not what the plug-in was written for."""


class Patches:
    def __init__(self) -> None:
        self._originals: list[tuple[object, str, Callable[..., Any]]] = []

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """The wrapper takes the original method, and then its parameters, under the same names."""
        original = getattr(owner, name)
        if hasattr(original, "lastword"):
            return
        ours = list(inspect.signature(wrapper).parameters.values())[1:]
        named = [it.name for it in ours if it.kind is it.POSITIONAL_OR_KEYWORD]
        theirs = list(inspect.signature(original).parameters)
        takes_more = len(named) < len(ours)
        if named != (theirs[: len(named)] if takes_more else theirs):
            raise Misfit(f"{owner.__name__}.{name} takes {theirs}")

        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        vars(method)["lastword"] = True
        self._originals.append((owner, name, original))
        setattr(owner, name, method)

    def undo(self) -> None:
        while self._originals:
            setattr(*self._originals.pop())


class Slice:
    """The time that one replay may keep the event loop."""

    def __init__(self) -> None:
        self._began = time.monotonic()

    def is_over(self) -> bool:
        return time.monotonic() - self._began > SLICE_SECONDS

    def restart(self) -> None:
        self._began = time.monotonic()


class Stamp:
    """Puts the announcement in a header of each stream. Behind a router, nothing else says which pod's it is."""

    def __init__(self, engine: str) -> None:
        self._engine, self._header = engine, b""

    def install(self, patches: Patches) -> None:
        from starlette.responses import StreamingResponse

        def start(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            if self._header:
                args[0].raw_headers.append((b"lastword-plugin", self._header))

        patches.wrap(StreamingResponse, "__init__", start)

    def set(self, files: str) -> None:
        self._header = json.dumps(announcement(files) | {"engine": self._engine}).encode()


def announcement(files: str) -> dict[str, str]:
    """What lastword reads to find a plug-in."""
    return {"files": files, "model_version": os.environ.get("LASTWORD_MODEL_VERSION", "").strip(), "protocol": "1"}
