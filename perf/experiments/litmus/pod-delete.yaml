# Deletes one server pod, with the grace that it has. It needs access.yaml.
apiVersion: litmuschaos.io/v1alpha1
kind: ChaosExperiment
metadata:
  name: lastword-pod-delete
  namespace: "${NAMESPACE}"
spec:
  definition:
    scope: Namespaced
    image: "${LITMUS_IMAGE}"
    imagePullPolicy: IfNotPresent
    command: [/bin/bash]
    args: [-c, ./experiments -name pod-delete]
    labels: {name: lastword-pod-delete, app.kubernetes.io/part-of: litmus}
    env:
      - {name: FORCE, value: "false"}
      # It strikes again after each interval until the duration is over, so this is once.
      - {name: TOTAL_CHAOS_DURATION, value: "1"}
      - {name: CHAOS_INTERVAL, value: "5"}
---
apiVersion: litmuschaos.io/v1alpha1
kind: ChaosEngine
metadata:
  name: lastword-pod-delete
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
    - name: lastword-pod-delete
