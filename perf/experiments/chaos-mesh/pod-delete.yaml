# Deletes one server pod, with the grace that it has. Chaos Mesh would otherwise give it none.
apiVersion: chaos-mesh.org/v1alpha1
kind: PodChaos
metadata:
  name: lastword-pod-delete
  namespace: "${NAMESPACE}"
spec:
  action: pod-kill
  gracePeriod: ${GRACE_SECONDS}
  mode: one
  selector:
    namespaces: ["${NAMESPACE}"]
    labelSelectors:
      app.kubernetes.io/name: lastword
      app.kubernetes.io/instance: "${RELEASE}"
      app.kubernetes.io/component: server
