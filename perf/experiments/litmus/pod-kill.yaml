# SIGKILL to one server's container, which the kubelet then restarts. It needs access.yaml.
apiVersion: litmuschaos.io/v1alpha1
kind: ChaosExperiment
metadata:
  name: lastword-pod-kill
  namespace: "${NAMESPACE}"
spec:
  definition:
    scope: Namespaced
    image: "${LITMUS_IMAGE}"
    imagePullPolicy: IfNotPresent
    command: [/bin/bash]
    args: [-c, ./experiments -name container-kill]
    labels: {name: lastword-pod-kill, app.kubernetes.io/part-of: litmus}
    env:
      - {name: SIGNAL, value: SIGKILL}
      # It strikes again after each interval until the duration is over, so this is once.
      - {name: TOTAL_CHAOS_DURATION, value: "1"}
      - {name: CHAOS_INTERVAL, value: "5"}
      - {name: TARGET_CONTAINER, value: lastword}
      # A helper pod does the work, through the node's runtime.
      - {name: LIB_IMAGE, value: "${LITMUS_IMAGE}"}
      - {name: CONTAINER_RUNTIME, value: containerd}
      - {name: SOCKET_PATH, value: /run/containerd/containerd.sock}
---
apiVersion: litmuschaos.io/v1alpha1
kind: ChaosEngine
metadata:
  name: lastword-pod-kill
  namespace: "${NAMESPACE}"
spec:
  engineState: active
  chaosServiceAccount: lastword-litmus
  # The drill judges the pods.
  defaultHealthCheck: false
  selectors:
    pods:
      - {namespace: "${NAMESPACE}", names: "${SERVER_POD}"}
  experiments:
    - name: lastword-pod-kill
