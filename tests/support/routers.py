"""Other people's routers, on loopback and with an empty environment. Each takes its servers in turn."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from support.checks import Json, require
from support.launcher import Engine
from support.ports import free_port

ROUTERS = ["smg", "vllm-router", "envoy"]
# By default these two shut a pod out for a minute, which is longer than a drill waits between faults.
_QUICK = ["--health-check-interval-secs=1", "--health-success-threshold=1", "--cb-timeout-duration-secs=1"]
QUICK = {"smg": _QUICK, "vllm-router": _QUICK, "envoy": []}
NGINX = """
daemon off; master_process off; pid {folder}/pid; error_log stderr; worker_rlimit_nofile 20000;
events {{ worker_connections 16384; }}
http {{
  access_log off; client_max_body_size 0; client_body_buffer_size 1m;
  client_body_temp_path {folder}; proxy_temp_path {folder};
  fastcgi_temp_path {folder}; uwsgi_temp_path {folder}; scgi_temp_path {folder};
  upstream pods {{ {servers} keepalive 128; }}
  server {{
    listen 127.0.0.1:{port} backlog=4096;
    proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
    location / {{ proxy_pass http://pods; }}
  }}
}}
"""


@contextmanager
def routing(name: str, servers: Sequence[str], *flags: str, **envoy: object) -> Iterator[Engine]:
    """One of `ROUTERS`, or nginx, once it passes requests on. The keywords are those of `envoy_config`."""
    program = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    require(program, f"{name} is not installed")
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.json")
        if name == "envoy":
            config.write_text(json.dumps(envoy_config(port, servers, **envoy)))  # type: ignore[arg-type]
            own = ["-c", str(config), "--concurrency", "1", "--disable-hot-restart", "--log-level", "warn"]
        elif name == "nginx":
            listed = " ".join(f"server {it};" for it in servers)
            config.write_text(NGINX.format(folder=folder, servers=listed, port=port))
            own = ["-c", str(config), "-e", "stderr"]
        else:
            own = ["launch", "--disable-tokenizer-autoload"] if name == "smg" else []
            own += ["--worker-urls", *(f"http://{it}" for it in servers), "--policy", "round_robin"]
            own += ["--host", "127.0.0.1", "--port", str(port), "--worker-startup-check-interval", "1"]
            own += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
        with Engine(["env", "-i", f"HOME={folder}", program, *own, *flags], port) as router:
            router.wait_for(lambda: lists_a_model(router), f"{name} to find its servers")
            yield router


def lists_a_model(router: Engine) -> bool:
    with suppress(OSError, ValueError):
        reply = router.request("GET", "/v1/models")
        return reply.status == 401 or (reply.status == 200 and bool(reply.json()["data"]))
    return False


def envoy_config(port: int, servers: Sequence[str], prefix: str = "/", http2: bool = False, checks: str = "") -> Json:
    """Only paths with the prefix are routed. `http2` is for its servers, and `checks` the path of their health."""

    def socket(address: str) -> Json:
        host, _, number = address.rpartition(":")
        return {"address": {"socket_address": {"address": host, "port_value": int(number)}}}

    def typed(name: str) -> Json:
        return {"@type": f"type.googleapis.com/envoy.extensions.{name}"}

    limits = dict.fromkeys(["max_connections", "max_pending_requests", "max_requests"], 100_000)
    endpoints = [{"lb_endpoints": [{"endpoint": socket(it)} for it in servers]}]
    cluster: Json = {"name": "pods", "load_assignment": {"cluster_name": "pods", "endpoints": endpoints}}
    cluster["circuit_breakers"] = {"thresholds": [limits]}
    if http2:
        options = typed("upstreams.http.v3.HttpProtocolOptions")
        options["explicit_http_config"] = {"http2_protocol_options": {}}
        cluster["typed_extension_protocol_options"] = {
            "envoy.extensions.upstreams.http.v3.HttpProtocolOptions": options
        }
    if checks:
        check: Json = {"timeout": "5s", "interval": "0.2s", "no_traffic_interval": "0.2s"}
        check |= {"healthy_threshold": 1, "unhealthy_threshold": 1, "http_health_check": {"path": checks}}
        cluster["health_checks"] = [check]
    # The default timeout is 15 s, and covers the whole stream.
    route = {"match": {"prefix": prefix}, "route": {"cluster": "pods", "timeout": "0s"}}
    manager = typed("filters.network.http_connection_manager.v3.HttpConnectionManager") | {
        "stat_prefix": "in",
        "route_config": {"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": [route]}]},
        "http_filters": [{"name": "router", "typed_config": typed("filters.http.router.v3.Router")}],
    }
    listener = socket(f"127.0.0.1:{port}") | {
        "filter_chains": [{"filters": [{"name": "http", "typed_config": manager}]}]
    }
    return {"static_resources": {"listeners": [listener], "clusters": [cluster]}}
