"""Wraps methods of vLLM's classes, in a way that can be undone."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


class Misfit(Exception):
    """This vLLM is not what the plug-in was written for."""


class Patches:
    def __init__(self) -> None:
        self._originals: list[tuple[type, str, Callable[..., Any]]] = []

    def wrap(self, owner: type, name: str, wrapper: Callable[..., Any]) -> None:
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
