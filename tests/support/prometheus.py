"""Runs rules and queries in a real Prometheus, and in promtool on series that a test makes up."""

import json
import subprocess
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from support import Call, Json, Process, Server, free_port
from support.chart import render
from support.needs import tool

# What the Prometheus Operator calls the targets of the chart's PodMonitor.
JOB = "default/lastword"

# For each pod, each metric's values in promtool's notation.
Pods = dict[str, dict[str, str]]


def check_with_promtool(folder: Path, pods: Pods, checks: list[Json], rules: Path | None = None) -> None:
    """The series have a value every 2 s from the time 0. The pod `stranger` belongs to another release."""
    series = []
    for pod, metrics in pods.items():
        job = "another" if pod == "stranger" else JOB
        for metric, values in metrics.items():
            name, _, label = metric.partition(" ")
            series.append({"series": f'{name}{{job="{job}",instance="{pod}",pod="{pod}",{label}}}', "values": values})
    test = {"interval": "2s", "input_series": series, "promql_expr_test": checks}
    path = folder / "test.json"
    files = [str(rules)] if rules else []
    path.write_text(json.dumps({"rule_files": files, "evaluation_interval": "10s", "tests": [test]}))
    result = subprocess.run([tool("promtool"), "test", "rules", path], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@contextmanager
def scraping(servers: dict[str, Server], rules: Path) -> Iterator[Callable[[str], list[Json]]]:
    """A Prometheus that has scraped each server. Gives a function from a query to the labels of its results."""
    interval = render(podMonitor={"enabled": True})["PodMonitor/lastword"]["spec"]["podMetricsEndpoints"][0]["interval"]
    targets = [{"targets": [server.api], "labels": {"pod": name}} for name, server in servers.items()]
    config = rules.with_name("prometheus.json")
    settings = {"global": {"scrape_interval": interval, "evaluation_interval": "1s"}, "rule_files": [str(rules)]}
    config.write_text(json.dumps(settings | {"scrape_configs": [{"job_name": JOB, "static_configs": targets}]}))
    address = f"127.0.0.1:{free_port()}"

    def query(expression: str) -> list[Json]:
        path = f"/api/v1/query?query={quote(expression)}"
        with suppress(ConnectionError, ValueError), closing(Call(address, "GET", path, None, {})) as call:
            return [it["metric"] for it in call.reply().json()["data"]["result"]]
        return []

    line = [tool("prometheus"), f"--config.file={config}", f"--web.listen-address={address}"]
    # Debian's build would otherwise keep its data in one place for all, and find the series of earlier tests there.
    line.append(f"--storage.tsdb.path={rules.with_name('data')}")
    with Process(line, cwd=rules.parent) as prometheus:
        prometheus.wait_for(lambda: len(query("up==1")) == len(servers), "every server to be scraped")
        yield query
