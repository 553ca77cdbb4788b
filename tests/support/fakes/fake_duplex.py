"""An engine that speaks gRPC and WebSockets, on the real libraries: `python fake_duplex.py PORT [--grpc-port N]`.

Its gRPC messages are plain bytes. It has no handler for SIGTERM, so the signal cuts every call.
"""

import argparse
import asyncio
import json
import os
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path

import grpc
from grpc.aio import ServicerContext
from websockets import ConnectionClosed, Request, Response
from websockets.asyncio.server import ServerConnection, serve


async def echo(message: bytes, context: ServicerContext) -> bytes:
    """Gives back the metadata whose names begin with `echo`, both before the answer and after it."""
    metadata = [(name, value) for name, value in context.invocation_metadata() if name.startswith("echo")]
    await context.send_initial_metadata(metadata)
    context.set_trailing_metadata(metadata)
    return message


async def fail(status: bytes, context: ServicerContext) -> None:
    await context.abort(grpc.StatusCode[status.decode()], "100% déjà vu", (("cause-bin", b"\0\xff"),))


async def wait(path: bytes, _context: ServicerContext) -> bytes:
    """Answers with its pid once that file exists. Files beside it say how far the call has come."""
    gate = Path(path.decode())
    gate.with_suffix(".began").touch()
    try:
        while not gate.exists():
            await asyncio.sleep(0.01)
    except asyncio.CancelledError:
        gate.with_suffix(".cancelled").touch()
        raise
    return b"%d" % os.getpid()


async def repeat(times: bytes, _context: ServicerContext) -> AsyncIterator[bytes]:
    for number in range(int(times)):
        yield b"%1000d" % number


async def join(messages: AsyncIterator[bytes], _context: ServicerContext) -> bytes:
    return b"".join([message async for message in messages])


async def talk(messages: AsyncIterator[bytes], context: ServicerContext) -> AsyncIterator[bytes]:
    """Echoes each message, but fails at the name of a status."""
    async for message in messages:
        if message.decode() in grpc.StatusCode.__members__:
            await fail(message, context)
        yield message


async def watch(_request: bytes, _context: ServicerContext) -> AsyncIterator[bytes]:
    yield b"\x08\x01"
    await asyncio.Future()


async def start_grpc(flags: argparse.Namespace) -> grpc.aio.Server:
    options = [("grpc.max_receive_message_length", -1), ("grpc.server.max_pending_requests", 10_000)]
    if flags.max_connection_age_ms:
        options.append(("grpc.max_connection_age_ms", flags.max_connection_age_ms))
    methods = {
        "Echo": grpc.unary_unary_rpc_method_handler(echo),
        "Fail": grpc.unary_unary_rpc_method_handler(fail),
        "Wait": grpc.unary_unary_rpc_method_handler(wait),
        "Repeat": grpc.unary_stream_rpc_method_handler(repeat),
        "Join": grpc.stream_unary_rpc_method_handler(join),
        "Talk": grpc.stream_stream_rpc_method_handler(talk),
    }
    services = {"fake.Engine": methods, "grpc.health.v1.Health": {"Watch": grpc.unary_stream_rpc_method_handler(watch)}}
    handlers = [grpc.method_handlers_generic_handler(*it) for it in services.items()]
    server = grpc.aio.server(handlers=handlers, options=options)
    server.add_insecure_port(f"127.0.0.1:{flags.grpc_port}")
    await server.start()
    return server


def answer_plainly(connection: ServerConnection, request: Request) -> Response | None:
    if "upgrade" not in request.headers:
        return connection.respond(200 if request.path == "/up" else 404, "")
    return connection.respond(403, "Not you") if "refuse" in request.path else None


async def converse(connection: ServerConnection) -> None:
    """Says what it was asked, and then echoes each message until one is `close`."""
    request = connection.request
    with suppress(ConnectionClosed):
        await connection.send(json.dumps({"path": request.path, "pid": os.getpid()}))
        async for message in connection:
            await (connection.close(4321, "As asked") if message == "close" else connection.send(message))
    print(f"Closed {request.path} with {connection.close_code}", flush=True)


async def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("port", type=int)
    parser.add_argument("--grpc-port", type=int)
    parser.add_argument("--max-connection-age-ms", type=int, help="as Triton's --grpc-max-connection-age")
    flags = parser.parse_args()
    # Kept, since a server that is collected stops.
    _grpc = await start_grpc(flags) if flags.grpc_port else None
    async with serve(
        converse,
        "127.0.0.1",
        flags.port,
        process_request=answer_plainly,
        select_subprotocol=lambda _, offered: offered[-1] if offered else None,
        max_size=None,
        ping_interval=None,
    ) as server:
        await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
