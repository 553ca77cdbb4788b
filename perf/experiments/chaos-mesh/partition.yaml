# Drops every packet between one server and the gateways for 20 s.
# The kubelet still reaches that server, so it stays ready and the gateways must notice by themselves.
apiVersion: chaos-mesh.org/v1alpha1
kind: NetworkChaos
metadata:
  name: lastword-partition
  namespace: "${NAMESPACE}"
spec:
  action: partition
  direction: both
  duration: 20s
  mode: one
  selector:
    namespaces: ["${NAMESPACE}"]
    labelSelectors:
      app.kubernetes.io/name: lastword
      app.kubernetes.io/instance: "${RELEASE}"
      app.kubernetes.io/component: server
  target:
    mode: all
    selector:
      namespaces: ["${NAMESPACE}"]
      labelSelectors:
        app.kubernetes.io/name: lastword
        app.kubernetes.io/instance: "${RELEASE}"
        app.kubernetes.io/component: gateway
