# Drops every packet from one server to the gateways for 20 s. It needs access.yaml.
# Litmus's own `pod-network-partition` is a NetworkPolicy, which need not touch connections that are already open.
apiVersion: litmuschaos.io/v1alpha1
kind: ChaosExperiment
metadata:
  name: lastword-partition
  namespace: "${NAMESPACE}"
spec:
  definition:
    scope: Namespaced
    image: "${LITMUS_IMAGE}"
    imagePullPolicy: IfNotPresent
    command: [/bin/bash]
    args: [-c, ./experiments -name pod-network-loss]
    labels: {name: lastword-partition, app.kubernetes.io/part-of: litmus}
    env:
      - {name: NETWORK_PACKET_LOSS_PERCENTAGE, value: "100"}
      - {name: TOTAL_CHAOS_DURATION, value: "20"}
      # The gateway's Service would stand for its ClusterIP, which these packets never carry.
      - {name: DESTINATION_IPS, value: "${GATEWAY_IPS}"}
      - {name: TARGET_CONTAINER, value: lastword}
      # A helper pod does the work, through the node's runtime.
      - {name: LIB_IMAGE, value: "${LITMUS_IMAGE}"}
      - {name: CONTAINER_RUNTIME, value: containerd}
      - {name: SOCKET_PATH, value: /run/containerd/containerd.sock}
---
apiVersion: litmuschaos.io/v1alpha1
kind: ChaosEngine
metadata:
  name: lastword-partition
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
    - name: lastword-partition
