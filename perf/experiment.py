"""Runs one Chaos Mesh or Litmus experiment on a release that has servers, a gateway and requests in flight.

It exits with 1 unless the tool finished, the pods show the fault, and the gateway moved an answer because of it.
Give it to `lastword-perf drill --run`, which makes the load and judges the answers. It needs kubectl, and must run
where the pods' addresses route.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from string import Template

# Users run this file by its path, which leaves `support` out of reach.
sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from support import CheckFailed, Json, address, metric, require

MANIFESTS = Path(__file__).resolve().parent / "experiments"
LITMUS_IMAGE = "litmuschaos/go-runner:3.31.0"
SIGKILLED = 137


@dataclass(frozen=True)
class Patience:
    """In seconds."""

    # For a controller to write any status.
    controller: float = 60
    # For the experiment to end. Litmus must first pull its images.
    experiment: float = 600
    # For the kubelet and the gateway to show the fault.
    evidence: float = 30
    between_polls: float = 1


@dataclass(frozen=True)
class Release:
    namespace: str
    name: str

    def pods(self, component: str) -> list[Json]:
        """Those that are not on their way out."""
        labels = {"name": "lastword", "instance": self.name, "component": component}
        selector = ",".join(f"app.kubernetes.io/{label}={value}" for label, value in labels.items())
        found = self.get("pods", f"--selector={selector}")["items"]
        return [pod for pod in found if "deletionTimestamp" not in pod["metadata"]]

    def get(self, *words: str) -> Json:
        return dict(json.loads(kubectl("get", *words, f"--namespace={self.namespace}", "--output=json")))


@dataclass(frozen=True)
class Tool:
    name: str
    # For each fault, the resource whose status follows it.
    resources: dict[str, str]
    # Takes the release and that resource. It fails if the tool reports a failure.
    has_finished: Callable[[Release, Json], bool]
    # Manifests that every experiment needs.
    shared: tuple[str, ...] = ()


def chaos_mesh_has_finished(_: Release, chaos: Json) -> bool:
    # The condition AllRecovered would not do: it also holds before anything is injected.
    records = chaos["status"].get("experiment", {}).get("containerRecords") or []
    counts = ["injectedCount", "recoveredCount"] if "duration" in chaos["spec"] else ["injectedCount"]
    return bool(records) and all(record[count] > 0 for record in records for count in counts)


def litmus_has_finished(release: Release, engine: Json) -> bool:
    if engine["status"].get("engineStatus") not in ("completed", "stopped"):
        return False
    name = f"{engine['metadata']['name']}-{engine['spec']['experiments'][0]['name']}"
    result = release.get("chaosresults.litmuschaos.io", name)["status"]["experimentStatus"]
    require(result["verdict"] == "Pass", f"Litmus did not pass its own experiment: {json.dumps(result)}")
    return True


@dataclass(frozen=True)
class Fault:
    # What the gateway may call a move that this fault causes.
    causes: tuple[str, ...]
    # Takes a server pod before the fault and after it, when it may be gone.
    has_struck: Callable[[Json, Json | None], bool] | None = None
    # The complaint if that holds for no pod.
    otherwise: str = ""


def was_killed(before: Json, after: Json | None) -> bool:
    if after is None or container(after)["restartCount"] == container(before)["restartCount"]:
        return False
    return bool(container(after)["lastState"].get("terminated", {}).get("exitCode") == SIGKILLED)


FAULTS = {
    "pod-kill": Fault(("pod_lost",), was_killed, "no server's container was restarted after a SIGKILL"),
    "pod-delete": Fault(("pod_draining", "handed_back"), lambda _, after: after is None, "no server pod was deleted"),
    # Kubernetes sees nothing of this one.
    "partition": Fault(("pod_silent",)),
}
TOOLS = {
    "chaos-mesh": Tool(
        "Chaos Mesh",
        dict.fromkeys(FAULTS, "podchaos.chaos-mesh.org") | {"partition": "networkchaos.chaos-mesh.org"},
        chaos_mesh_has_finished,
    ),
    "litmus": Tool("Litmus", dict.fromkeys(FAULTS, "chaosengines.litmuschaos.io"), litmus_has_finished, ("access",)),
}


def run(tool: str, fault: str, release: Release, litmus_image: str, patience: Patience) -> str:
    """Says what proves the fault."""
    require_installed(tool, fault)
    text = manifest(tool, fault, placeholders(release, litmus_image))
    servers, gateways = release.pods("server"), release.pods("gateway")
    moved_before = moves(gateways, FAULTS[fault])
    with created(text):
        wait_for_tool(TOOLS[tool], fault, release, patience)

    def moved() -> int:
        return moves(gateways, FAULTS[fault]) - moved_before

    finished, causes = f"{TOOLS[tool].name} finished {fault}", " or ".join(FAULTS[fault].causes)
    if has_struck := FAULTS[fault].has_struck:

        def struck() -> list[str]:
            now = {pod["metadata"]["uid"]: pod for pod in release.pods("server")}
            return [pod["metadata"]["name"] for pod in servers if has_struck(pod, now.get(pod["metadata"]["uid"]))]

        require(poll(struck, patience.evidence, patience), f"{finished}, but {FAULTS[fault].otherwise}")
        finished += f" on {', '.join(struck())}"
    complaint = f"{finished}, but the gateway moved no answer for {causes}. The fault missed, or there was no load"
    require(poll(lambda: moved() > 0, patience.evidence, patience), complaint)
    return f"{finished}, and the gateway moved {moved()} answers for {causes}"


def require_installed(tool: str, fault: str) -> None:
    resource = TOOLS[tool].resources[fault]
    found = kubectl("get", "customresourcedefinition", resource, "--ignore-not-found", "--output=name")
    require(found.strip(), f"the cluster has no CustomResourceDefinition {resource}. Install {TOOLS[tool].name}")


def placeholders(release: Release, litmus_image: str) -> dict[str, str]:
    servers, gateways = release.pods("server"), release.pods("gateway")
    where = f"the release {release.name} in the namespace {release.namespace}"
    require(servers, f"{where} has no server pod")
    require(gateways, f"{where} has no gateway pod. Install it with gateway.enabled")
    for pod in servers + gateways:
        require(container(pod).get("ready"), f"the pod {pod['metadata']['name']} is not ready")
    return {
        "NAMESPACE": release.namespace,
        "RELEASE": release.name,
        "SERVER_POD": servers[0]["metadata"]["name"],
        "GRACE_SECONDS": str(servers[0]["spec"]["terminationGracePeriodSeconds"]),
        "GATEWAY_IPS": ",".join(pod["status"]["podIP"] for pod in gateways),
        "LITMUS_IMAGE": litmus_image,
    }


def manifest(tool: str, fault: str, values: dict[str, str]) -> str:
    text = "---\n".join((MANIFESTS / tool / f"{name}.yaml").read_text() for name in (*TOOLS[tool].shared, fault))
    # Text goes between double quotes, where YAML has JSON's escapes.
    return Template(text).substitute({name: json.dumps(value)[1:-1] for name, value in values.items()})


@contextmanager
def created(text: str) -> Iterator[None]:
    try:
        # `apply` would take an earlier run's resource, and its finished status, for this one's.
        kubectl("create", "--filename=-", given=text)
        yield
    finally:
        try:
            kubectl("delete", "--filename=-", "--ignore-not-found", "--timeout=2m", given=text)
        except CheckFailed as error:
            print(f"The experiment is still in the cluster: {error}", file=sys.stderr)


def wait_for_tool(tool: Tool, fault: str, release: Release, patience: Patience) -> None:
    def read() -> Json:
        return release.get(tool.resources[fault], f"lastword-{fault}")

    require(
        poll(lambda: read().get("status"), patience.controller, patience),
        f"no controller took up the experiment in {patience.controller:g} s. "
        f"Check that {tool.name}'s is running, and that it watches the namespace {release.namespace}",
    )
    if not poll(lambda: tool.has_finished(release, read()), patience.experiment, patience):
        status = json.dumps(read()["status"])
        raise CheckFailed(f"{tool.name} did not finish {fault} in {patience.experiment:g} s. Its status is {status}")


def moves(gateways: list[Json], fault: Fault) -> int:
    total = 0.0
    for pod in gateways:
        (spec,) = (it for it in pod["spec"]["containers"] if it["name"] == "lastword")
        at = address(pod["status"]["podIP"], spec["ports"][0]["containerPort"])
        try:
            total += sum(metric(at, "lastword_moves_total", cause=cause) for cause in fault.causes)
        except OSError as error:
            raise CheckFailed(f"cannot read the metrics of {pod['metadata']['name']} at {at}: {error}") from error
    return round(total)


def container(pod: Json) -> Json:
    """The status of lastword's container, which is empty until the pod has a node. A mesh adds others."""
    return next((it for it in pod["status"].get("containerStatuses", []) if it["name"] == "lastword"), {})


def poll(probe: Callable[[], object], seconds: float, patience: Patience) -> bool:
    """Whether the probe came true in time."""
    deadline = time.monotonic() + seconds
    while not probe():
        if time.monotonic() >= deadline:
            return False
        time.sleep(patience.between_polls)
    return True


def kubectl(*words: str, given: str = "") -> str:
    try:
        done = subprocess.run(["kubectl", *words], input=given, capture_output=True, text=True)
    except FileNotFoundError as error:
        raise CheckFailed("kubectl is not installed") from error
    require(done.returncode == 0, f"kubectl {' '.join(words)}: {done.stderr.strip()}")
    return done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tool", choices=TOOLS)
    parser.add_argument("fault", choices=FAULTS)
    parser.add_argument("--namespace", "-n", required=True)
    parser.add_argument("--release", default="lastword", help="the name of the Helm release (default: %(default)s)")
    parser.add_argument("--litmus-image", default=LITMUS_IMAGE, help="(default: %(default)s)")
    parser.add_argument("--print", action="store_true", help="print the manifests for this release, and run nothing")
    args = parser.parse_args()
    release = Release(args.namespace, args.release)
    try:
        if args.print:
            print(manifest(args.tool, args.fault, placeholders(release, args.litmus_image)), end="")
        else:
            print(run(args.tool, args.fault, release, args.litmus_image, Patience()))
    except CheckFailed as error:
        sys.exit(f"The experiment failed: {error}")


if __name__ == "__main__":
    main()
