# What Litmus's runner and these three experiments may do, in the release's namespace only.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: lastword-litmus
  namespace: "${NAMESPACE}"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: lastword-litmus
  namespace: "${NAMESPACE}"
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, delete, deletecollection, get, list, patch, update]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [pods/exec], verbs: [create, get, list]}
  - {apiGroups: [""], resources: [events], verbs: [create, get, list, patch, update]}
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list]}
  - {apiGroups: [apps], resources: [deployments, replicasets, statefulsets], verbs: [get, list]}
  - {apiGroups: [batch], resources: [jobs], verbs: [create, delete, deletecollection, get, list]}
  - apiGroups: [litmuschaos.io]
    resources: [chaosengines, chaosexperiments, chaosresults]
    verbs: [create, delete, get, list, patch, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: lastword-litmus
  namespace: "${NAMESPACE}"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: lastword-litmus}
subjects:
  - {kind: ServiceAccount, name: lastword-litmus, namespace: "${NAMESPACE}"}
