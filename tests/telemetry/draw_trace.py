"""Draws docs/images/shutdown-trace.svg from what a shutdown on `sim` exports. Run it when the trace changes."""

import time

from opentelemetry.proto.trace.v1.trace_pb2 import Span

from support import ROOT, serving
from support.fakes.collector import Collector, attributes, collecting

WIDTH, LEFT, RIGHT, TOP, ROW = 860, 200, 80, 56, 24
COLOURS = {"shutdown": "#57606a", "request": "#1a7f37", "release_worker": "#8250df"}


def record() -> Collector:
    flags = {"devices": "sim:20ms,sim:20ms", "withdraw_delay": "2s", "grace_period": "30s"}
    with collecting() as collector, serving(env=collector.env, **flags) as server:
        server.wait_for_metric("lastword_workers_ready", 2)
        calls = [server.send("/v1/completions", {"prompt": "a", "max_tokens": length}) for length in (80, 210)]
        time.sleep(0.5)
        server.process.terminate()
        time.sleep(0.8)
        calls.append(server.send("/v1/completions", {"prompt": "a", "max_tokens": 110}))
        assert [call.reply().status for call in calls] == [200] * 3
        assert server.wait_exit() == 0
    return collector


def rows(collector: Collector, span: Span, depth: int = 0) -> list[tuple[int, str, Span]]:
    worker = attributes(span.attributes).get("lastword.worker", "")
    below = [row for child in collector.children(span) for row in rows(collector, child, depth + 1)]
    return [(depth, f"{span.name} {worker}".strip(), span), *below]


def draw(collector: Collector) -> str:
    [root] = collector.spans("shutdown")
    linked = {link.span_id for link in root.links}
    table = rows(collector, root) + [(0, "request (linked)", it) for it in collector.spans() if it.span_id in linked]
    first, last = min(span.start_time_unix_nano for *_, span in table), root.end_time_unix_nano
    bottom = TOP + ROW * len(table)

    def x(nanoseconds: int) -> float:
        return round(LEFT + (WIDTH - LEFT - RIGHT) * (nanoseconds - first) / (last - first), 1)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 12}" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        '<text x="12" y="20" font-weight="bold">A shutdown on sim, as exported over OTLP</text>',
    ]
    for second, at in enumerate(range(root.start_time_unix_nano, last, 10**9)):
        label = f"{second} s" if second else "SIGTERM"
        parts.append(f'<path d="M{x(at)} {TOP - 6}V{bottom}" stroke="#d0d7de"/>')
        parts.append(f'<text x="{x(at)}" y="{TOP - 12}" text-anchor="middle">{label}</text>')
    for row, (depth, name, span) in enumerate(table):
        y, start, end = TOP + ROW * row, span.start_time_unix_nano, span.end_time_unix_nano
        width, seconds = max(round(x(end) - x(start), 1), 2), (end - start) / 1e9
        took = f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.2f} ms"
        colour = COLOURS.get(span.name, "#0969da")
        parts.append(f'<text x="{12 + 18 * depth}" y="{y + 16}">{name}</text>')
        parts.append(f'<rect x="{x(start)}" y="{y + 4}" width="{width}" height="16" fill="{colour}"/>')
        parts.append(f'<text x="{x(start) + width + 6:.1f}" y="{y + 16}">{took}</text>')
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    (ROOT / "docs/images/shutdown-trace.svg").write_text(draw(record()))
