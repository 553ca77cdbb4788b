# SIGKILL to one server's container, which the kubelet then restarts.
# Chaos Mesh's own `pod-kill` is a deletion, which even with no grace begins with SIGTERM.
apiVersion: chaos-mesh.org/v1alpha1
kind: PodChaos
metadata:
  name: lastword-pod-kill
  namespace: "${NAMESPACE}"
spec:
  action: container-kill
  containerNames: [lastword]
  mode: one
  selector:
    namespaces: ["${NAMESPACE}"]
    labelSelectors:
      app.kubernetes.io/name: lastword
      app.kubernetes.io/instance: "${RELEASE}"
      app.kubernetes.io/component: server
