"""What the tests and `perf` share. The names here need only the standard library."""

from support.answers import completion, holder, last_error, text_of, undisturbed, without_cached
from support.calls import Call, Reply, metric
from support.checks import PATIENCE, CheckFailed, Json, require, wait_until
from support.launcher import Engine, Front, Serve, Server, fake_vllm, fronting, running, serving, started, wrapping
from support.ports import address, free_port, spare_host
from support.processes import Process, children_of, cpu_seconds, descendants, is_running, memory, wait_gone
from support.programs import BIN, REAL_MODEL, ROOT, clean_environment, command_line, run

__all__ = [
    "BIN",
    "PATIENCE",
    "REAL_MODEL",
    "ROOT",
    "Call",
    "CheckFailed",
    "Engine",
    "Front",
    "Json",
    "Process",
    "Reply",
    "Serve",
    "Server",
    "address",
    "children_of",
    "clean_environment",
    "command_line",
    "completion",
    "cpu_seconds",
    "descendants",
    "fake_vllm",
    "free_port",
    "fronting",
    "holder",
    "is_running",
    "last_error",
    "memory",
    "metric",
    "require",
    "run",
    "running",
    "serving",
    "spare_host",
    "started",
    "text_of",
    "undisturbed",
    "wait_gone",
    "wait_until",
    "without_cached",
    "wrapping",
]
