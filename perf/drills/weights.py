"""Rolls out new weights and broken releases, with no spare GPU, long answers and engines that never repeat themselves.

The chart has its spot values, and a fake vLLM under `wrap`. The pods get this Python and the fake from the node, so it
must run on the only node of the cluster that KUBECONFIG names, with Helm 4. It exits with 1 if an answer is lost,
mixed or garbage, or if a broken release gets past its first pod.
"""

import argparse
import json
import shlex
import sys
from pathlib import Path

from drills.rollouts import GATEWAY, HELM_UPGRADE, ROOT, Drill, load, run
from support import Json

# Answers take 30 s, which is twice a spot node's notice.
STEP, TOKENS = 0.1, 300
CAUSES = {"errors": "no kernel image", "nan": "gave NaN", "shuffled": "gave garbage"}


def command(*flags: str) -> list[str]:
    fake = ["/python/bin/python3", "/tests/support/fakes/fake_vllm", "--plugin=on", f"--step={STEP}", "--load-time=3"]
    return [*fake, *flags, "--port={port}"]


def upgrade(*flags: str) -> str:
    """Nothing but the engine's own flags says that the weights are new."""
    return f"{HELM_UPGRADE} --set-json {shlex.quote('engine.command=' + json.dumps(command(*flags)))}"


def rolled_back(flaw: str) -> str:
    return f"""{upgrade(f"--flaw={flaw}")} --rollback-on-failure --timeout=80s &
        until kubectl describe pods --namespace "$NAMESPACE" | grep 'Message:.*{CAUSES[flaw]}'
        do kill -0 $! && sleep 1 || exit; done
        ! wait $! && helm history lastword --namespace "$NAMESPACE" | grep 'deployed.*Rollback'"""


def drill(image: str, replicas: int, action: str) -> Drill:
    folders = {"python": sys.base_prefix, "tests": str(ROOT / "tests")}
    engine: Json = {"image": image, "command": command(), "env": [{"name": "LD_LIBRARY_PATH", "value": "/python/lib"}]}
    engine["volumes"] = [{"name": name, "hostPath": {"path": path}} for name, path in folders.items()]
    engine["volumeMounts"] = [{"name": name, "mountPath": f"/{name}", "readOnly": True} for name in folders]
    values = GATEWAY | {"mode": "cpu", "replicaCount": replicas, "rollout": {"maxSurge": 0}, "engine": engine}
    flags = load(2, TOKENS, 10, "--new-weights", "--patience=5m", f"--run={action}")
    return Drill(values, flags, value_files=(ROOT / "helm/values-spot.yaml",))


# The replicas, the action, and whether the weights are others at the end.
DRILLS = {
    "same-weights": (2, upgrade("--max-model-len=4096"), False),
    "new-weights": (2, upgrade("--weights=new"), True),
    "new-weights-single": (1, upgrade("--weights=new"), True),
    **{flaw: (2, rolled_back(flaw), False) for flaw in CAUSES},
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drills", nargs="*", help=f"any of: {' '.join(DRILLS)}")
    parser.add_argument("--image", required=True, metavar="REPOSITORY:TAG", help="the small image")
    parser.add_argument("--bin", type=Path, default=ROOT / "target/release")
    parser.add_argument("--out", type=Path, default=ROOT / "target/drills", help="gets JSON and SVG for each drill")
    args, passed = parser.parse_args(namespace=argparse.Namespace(values=[])), True
    args.out.mkdir(parents=True, exist_ok=True)
    print("| Drill | Requests | Whole | Old pods that stayed | Longest shutdown | |\n" + "| --- " * 6 + "|")
    for name in args.drills or DRILLS:
        replicas, action, changes = DRILLS[name]
        report = run(name, drill(args.image, replicas, action), args)
        stayed = sum([stage for _, stage in pod["stages"]] == ["ready"] for pod in report["pods"])
        is_right = report["passed"] and report["weights_changed"] == changes and stayed == (name in CAUSES)
        cells = [name, report["requests"], report["verdicts"]["whole"], stayed, f"{report['shutdown']:.1f} s"]
        print("|", " | ".join(map(str, cells)), "|", "" if is_right else "FAILED", "|", flush=True)
        passed &= is_right
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
