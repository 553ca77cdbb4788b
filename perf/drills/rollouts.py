"""Installs the chart and runs rollout drills on the cluster that KUBECONFIG names, in a namespace of its own.

It needs helm and kubectl, and must run where ClusterIPs route. It exits with 1 if a drill loses what it should not.
"""

import argparse
import json
import shlex
import shutil
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import experiment
from support import CheckFailed, Json, Process, address, require, spare_host

ROOT = Path(__file__).resolve().parents[2]
HELM_UPGRADE = 'helm upgrade lastword "$CHART" --namespace "$NAMESPACE" --reuse-values'


@dataclass(frozen=True)
class Drill:
    values: Json
    flags: list[str]
    workload: str = "deployment/lastword"
    behind_nginx: bool = False
    may_lose: bool = False
    # What it needs beyond a cluster and the small image. Such a drill runs only when it is named.
    needs: str = ""
    # The engine in --values runs in a plain Deployment of its own, with no lastword at all.
    is_bare: bool = False
    # The tool and the fault, if one of `perf/experiments` is what disturbs the pods.
    chaos: tuple[str, str] | None = None
    value_files: tuple[Path, ...] = ()


def load(rate: float, tokens: int, lead: float, *more: str) -> list[str]:
    return [f"--rate={rate}", f"--max-tokens={tokens}", f"--lead={lead}s", *more]


SIM: Json = {"mode": "sim", "model": {"id": "sim"}, "maxNumSeqs": 4096}
# Answers of 15 s, and of 10 s.
PUBLISHED = SIM | {"replicaCount": 4, "simStep": "1s"}
ROUTINE = SIM | {"simStep": "500ms", "withdrawDelaySeconds": 5, "maxGenerationSeconds": 10, "gracePeriodSeconds": 30}
UNPREPARED = {"preStop": {"enabled": False}, "withdrawDelaySeconds": 0}
SHORT_GRACE = {"gracePeriodSeconds": 3, "allowShortGrace": True}
REAL = {"mode": "cpu", "extraArgs": ["--threads=1", "--kv-cache-tokens=8192"]}
GATEWAY: Json = {"gateway": {"enabled": True}}
MOVING = PUBLISHED | SHORT_GRACE | GATEWAY
ON_THE_NODE = "to run on the pods' node, with ctr and nft"
ONE_POD = 'kubectl get pods -n "$NAMESPACE" -l app.kubernetes.io/component=server -o jsonpath='
KILL = f"""for at in 0 1; do id=$({ONE_POD}"{{.items[$at].status.containerStatuses[0].containerID}}")
    ctr --namespace k8s.io tasks kill --signal 9 "${{id#*//}}" && sleep 5 || exit; done"""
PARTITION = f"""ip=$({ONE_POD}'{{.items[0].status.podIP}}') && trap 'nft delete table inet lastword' EXIT &&
    case $ip in *:*) from="ip6 saddr $ip" ;; *) from="ip saddr $ip" ;; esac &&
    nft "table inet lastword {{ chain cut {{ type filter hook prerouting priority -300; $from drop; }}; }}" &&
    sleep 20"""
ACTIONS = {action: f"--action={action}" for action in ("delete", "evict", "scale-down", "drain")}
ACTIONS["upgrade"] = f"--run={HELM_UPGRADE} --set-string podAnnotations.rollout=$$"
A_REAL_VLLM = "engine.image, and an engine.command with {port} in it, in a JSON file of --values"
VLLM = SHORT_GRACE | GATEWAY | {"mode": "cpu"}
VLLM_LOAD = load(0.2, 100, 30, "--patience=5m")


def experiment_drill(tool: str, fault: str) -> Drill:
    command = f'{shlex.join([sys.executable, experiment.__file__, tool, fault])} --namespace "$NAMESPACE"'
    needs = f"{experiment.TOOLS[tool].name} in the cluster"
    return Drill(MOVING, load(100, 15, 8, f"--run={command}"), needs=needs, chaos=(tool, fault))


DRILLS = {
    "short": Drill(ROUTINE | {"simStep": "100ms", "withdrawDelaySeconds": 3}, load(50, 20, 2)),
    # The server is told of a longer grace than it has, so that it is killed in mid-drain.
    "killed": Drill(
        PUBLISHED | UNPREPARED | SHORT_GRACE | {"extraArgs": ["--grace-period=90s"]},
        load(500, 15, 16),
        behind_nginx=True,
        may_lose=True,
    ),
    "no-withdraw": Drill(PUBLISHED | UNPREPARED, load(500, 15, 16), behind_nginx=True, may_lose=True),
    "default": Drill(PUBLISHED, load(500, 15, 16), behind_nginx=True),
    **{
        f"{name}-{grace}": Drill(ROUTINE | {"gracePeriodSeconds": grace}, load(20, 20, 2, flag))
        for grace in (30, 60, 90)
        for name, flag in ACTIONS.items()
    },
    "pooled": Drill(ROUTINE, load(20, 20, 2, "--connections=pooled")),
    "pooled-nginx": Drill(ROUTINE, load(20, 20, 2, "--connections=pooled"), behind_nginx=True),
    "statefulset": Drill(ROUTINE | {"workload": "StatefulSet"}, load(20, 20, 2), "statefulset/lastword"),
    "no-spare-gpu": Drill(
        ROUTINE | {"mode": "gpu", "gpusPerPod": 2, "extraArgs": ["--devices=sim:500ms,sim:500ms"]},
        load(20, 20, 2),
        needs="exactly four GPUs, which it asks for and does not use",
    ),
    "real": Drill(ROUTINE | REAL | {"model": {}}, load(0.5, 100, 5), needs="the full image, and a model in --values"),
    "gateway": Drill(MOVING, load(500, 15, 16)),
    "gateway-real": Drill(
        MOVING | REAL | {"model": {}, "replicaCount": 2},
        load(0.2, 200, 8),
        needs="the full image, and a model in --values",
    ),
    "gateway-kill": Drill(MOVING, load(100, 15, 8, f"--run={KILL}"), needs=ON_THE_NODE),
    "gateway-partition": Drill(MOVING, load(100, 15, 8, f"--run={PARTITION}"), needs=ON_THE_NODE),
    "gateway-single": Drill(MOVING | {"replicaCount": 1, "rollout": {"maxSurge": 0}}, load(100, 15, 8)),
    "gateway-itself": Drill(PUBLISHED | GATEWAY, load(100, 15, 8), "deployment/lastword-gateway"),
    "gateway-new-model": Drill(
        PUBLISHED | GATEWAY | {"model": {"id": "old", "servedName": "sim"}},
        load(100, 15, 8, f"--run={HELM_UPGRADE} --set model.id=new", "--sim-model=old", "--sim-model=new"),
    ),
    **{f"{tool}-{fault}": experiment_drill(tool, fault) for tool in experiment.TOOLS for fault in experiment.FAULTS},
    "vllm-bare": Drill({}, VLLM_LOAD, "deployment/vllm", may_lose=True, needs=A_REAL_VLLM, is_bare=True),
    "vllm-wrap": Drill(VLLM, VLLM_LOAD, needs=A_REAL_VLLM),
}


def output(*line: str, given: str = "") -> str:
    return subprocess.run(line, input=given, check=True, stdout=subprocess.PIPE, text=True).stdout


def url_of(service: str, namespace: str) -> str:
    return address(output("kubectl", "get", "service", service, "-n", namespace, "-o=jsonpath={.spec.clusterIP}"), 8000)


def bare_vllm(value_files: list[Path]) -> str:
    """A Service and a Deployment of two pods with 3 s of grace. The last file of values must be JSON."""
    engine = json.loads(value_files[-1].read_text())["engine"]
    container = {
        "name": "vllm",
        "env": engine.get("env", []),
        "volumeMounts": [*engine.get("volumeMounts", []), {"name": "shm", "mountPath": "/dev/shm"}],
        "image": engine["image"],
        "command": [*(word.replace("{port}", "8000") for word in engine["command"]), "--host=0.0.0.0"],
        "readinessProbe": {"httpGet": {"path": "/health", "port": 8000}, "periodSeconds": 1, "timeoutSeconds": 3},
    }
    volumes = [*engine.get("volumes", []), {"name": "shm", "emptyDir": {"medium": "Memory"}}]
    pod = {"terminationGracePeriodSeconds": 3, "containers": [container], "volumes": volumes}
    # The Service would otherwise set VLLM_PORT, to a URL.
    pod["enableServiceLinks"] = False
    labels, named = {"app": "vllm"}, {"metadata": {"name": "vllm"}}
    deployment = {"replicas": 2, "selector": {"matchLabels": labels}}
    deployment["template"] = {"metadata": {"labels": labels}, "spec": pod}
    items = [
        named | {"apiVersion": "apps/v1", "kind": "Deployment", "spec": deployment},
        named | {"apiVersion": "v1", "kind": "Service", "spec": {"selector": labels, "ports": [{"port": 8000}]}},
    ]
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": items})


@contextmanager
def release(drill: Drill, image: str, value_files: list[Path], secret: Json | None = None) -> Iterator[str]:
    """Installs the chart in a new namespace, which it gives. `secret` is the data of a Secret there, named drill."""
    namespace = f"lastword-drill-{uuid.uuid4().hex[:6]}"
    repository, _, tag = image.rpartition(":")
    line = ["helm", "install", "lastword", str(ROOT / "helm"), f"--namespace={namespace}", "--values=-"]
    line += [*(f"--values={path}" for path in (*drill.value_files, *value_files)), "--wait", "--timeout=10m"]
    values = drill.values | {"image": {"repository": repository, "tag": tag}}
    output("kubectl", "create", "namespace", namespace)
    try:
        if secret:
            manifest = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "drill"}, "stringData": secret}
            output("kubectl", "create", f"--namespace={namespace}", "--filename=-", given=json.dumps(manifest))
        if drill.is_bare:
            output("kubectl", "apply", f"--namespace={namespace}", "--filename=-", given=bare_vllm(value_files))
            output("kubectl", "rollout", "status", f"--namespace={namespace}", drill.workload)
        else:
            output(*line, given=json.dumps(values))
        yield namespace
    finally:
        output("kubectl", "delete", "namespace", namespace, "--ignore-not-found", "--wait=false")
        output("kubectl", "delete", "pods", "--all", f"--namespace={namespace}", "--now")


@contextmanager
def nginx(upstream: str, read_timeout: str = "60s") -> Iterator[str]:
    """An nginx with its default policy for retries, as an ingress would be. Gives its address."""
    address = f"{spare_host()}:8000"
    temporary = "".join(f"{kind}_temp_path tmp;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    config = f"""daemon off; master_process off; pid nginx.pid; error_log /dev/null;
        events {{ worker_connections 65536; }}
        http {{ access_log off; {temporary}
            upstream pods {{ server {upstream}; keepalive 64; }}
            server {{ listen {address} backlog=4096; location / {{
                proxy_pass http://pods; proxy_connect_timeout 5s; proxy_read_timeout {read_timeout};
                proxy_http_version 1.1; proxy_set_header Connection "";
            }} }} }}"""
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "nginx.conf").write_text(config)
        line = [shutil.which("nginx") or "/usr/sbin/nginx", "-e", "/dev/null", "-p", folder, "-c", "nginx.conf"]
        with Process(["sh", "-c", 'ulimit -n "$(ulimit -Hn)"; exec "$@"', "-", *line]) as process:
            process.wait_for((Path(folder) / "nginx.pid").exists, "nginx")
            yield address


def run(name: str, drill: Drill, args: argparse.Namespace) -> Json:
    result = args.out / f"{name}.json"
    result.unlink(missing_ok=True)
    with ExitStack() as stack:
        namespace = stack.enter_context(release(drill, args.image, args.values))
        service = "lastword-gateway" if "gateway" in drill.values else "vllm" if drill.is_bare else "lastword"
        if drill.chaos:
            # Chaos Mesh can be set to leave a namespace alone unless it opts in. This one is the drill's own.
            output("kubectl", "annotate", "namespace", namespace, "chaos-mesh.org/inject=enabled")
        url = url_of(service, namespace)
        url = stack.enter_context(nginx(url)) if drill.behind_nginx else url
        line = ["env", f"CHART={ROOT / 'helm'}", f"NAMESPACE={namespace}", str(args.bin / "lastword-perf"), "drill"]
        line += [f"--namespace={namespace}", f"--workload={drill.workload}", f"--url={url}", "--timeout=15m"]
        line += [f"--json={result}", f"--svg={result.with_suffix('.svg')}", *drill.flags]
        status = subprocess.run(line, stdout=sys.stderr).returncode
    require(result.exists(), f"the drill {name} did not run")
    report: Json = json.loads(result.read_text())
    report["shutdown"] = max((pod["shutdown_seconds"] or 0 for pod in report["pods"]), default=0)
    # The kubelet reports an exit up to a second late, which a grace of 3 s has no room for.
    budget = max(0.8 * drill.values.get("gracePeriodSeconds", 600), 10)
    report["passed"] = drill.may_lose or (status == 0 and report["shutdown"] <= budget)
    return report


def main() -> None:
    needs = [f"{name} needs {drill.needs}." for name, drill in DRILLS.items() if drill.needs]
    parser = argparse.ArgumentParser(description=__doc__, epilog=" ".join(needs))
    parser.add_argument("drills", nargs="*", help=f"any of: {' '.join(DRILLS)}")
    parser.add_argument("--image", required=True, metavar="REPOSITORY:TAG")
    parser.add_argument("--values", type=Path, action="append", default=[], help="more values for the chart")
    parser.add_argument("--bin", type=Path, default=ROOT / "target/release")
    parser.add_argument("--out", type=Path, default=ROOT / "target/drills", help="gets JSON and SVG for each drill")
    args = parser.parse_args()
    if unknown := set(args.drills) - set(DRILLS):
        parser.error(f"there is no drill {min(unknown)}")
    try:
        for name in args.drills:
            if chaos := DRILLS[name].chaos:
                experiment.require_installed(*chaos)
    except CheckFailed as error:
        sys.exit(f"{name} cannot run: {error}")
    args.out.mkdir(parents=True, exist_ok=True)

    print("| Drill | Requests | A second | Cut | 5xx | Refused | Corrupt | Success | Longest shutdown | |")
    print("| --- " * 10 + "|")
    passed = True
    for name in args.drills or [name for name, drill in DRILLS.items() if not drill.needs]:
        report = run(name, DRILLS[name], args)
        passed &= report["passed"]
        cells = [name, report["requests"], round(report["requests_per_second"], 1)]
        cells += [report["verdicts"][verdict] for verdict in ("cut", "5xx", "refused", "corrupt")]
        cells += [f"{report['success_percent']}%", f"{report['shutdown']:.1f} s", "" if report["passed"] else "FAILED"]
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
