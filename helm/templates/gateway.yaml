{{- if or .Values.gateway.enabled .Values.gateway.service -}}
{{- $gateway := .Values.gateway -}}
{{- include "lastword.checkGrace" (dict "root" . "grace" $gateway.gracePeriodSeconds "name" "gateway.gracePeriodSeconds" "waiver" "allowShortGrace") -}}
{{- $name := include "lastword.front" . -}}
{{- $self := list . "gateway" -}}
{{- $backend := include "lastword.backend" . | splitList ":" | first -}}
{{- if eq $backend (printf "%s/%s" .Release.Namespace $name) -}}
  {{- fail (printf "gateway.service is %s, which is the gateway's own Service. Name your engine's." $gateway.service) -}}
{{- end -}}
{{- $backendNamespace := splitList "/" $backend | first -}}
{{- $isAway := ne $backendNamespace .Release.Namespace -}}
{{- /* Neither part can hold a dot, so releases of two namespaces never get the same name. */ -}}
{{- $role := $isAway | ternary (printf "%s.%s" $name .Release.Namespace) $name -}}
{{- $image := dict "repository" ($gateway.image.repository | default .Values.image.repository) "tag" (include "lastword.tag" $gateway.image | default .Values.image.tag) -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "lastword.labels" $self | nindent 4 }}
spec:
  {{- if not $gateway.autoscaling.enabled }}
  replicas: {{ int $gateway.replicaCount }}
  {{- end }}
  selector:
    matchLabels: {{- include "lastword.selector" $self | nindent 6 }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    {{- include "lastword.pod" (dict "root" . "component" "gateway" "grace" $gateway.gracePeriodSeconds
      "image" $image "args" (include "lastword.gatewayArgs" . | fromJsonArray)
      "resources" (include "lastword.gatewayResources" . | fromJson) "own" $gateway) | nindent 4 }}
---
{{ include "lastword.serviceAndBudget" (append $self $name) }}
{{- include "lastword.account" $self }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $role }}
  {{- if $isAway }}
  namespace: {{ quote $backendNamespace }}
  {{- end }}
  labels: {{- include "lastword.labels" $self | nindent 4 }}
rules:
  # EndpointSlices have generated names, so this cannot be narrowed to one Service's.
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  {{- /* An empty list of names would allow every Service. */}}
  {{- with include "lastword.servicesIn" (list . $backendNamespace) | fromJsonArray }}
  # Only the Service itself has the order of its ports, and the numbers that clients know them by.
  - {apiGroups: [""], resources: [services], resourceNames: {{ toJson . }}, verbs: [get]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $role }}
  {{- if $isAway }}
  namespace: {{ quote $backendNamespace }}
  {{- end }}
  labels: {{- include "lastword.labels" $self | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $role }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "lastword.accountName" $self | quote }}, namespace: {{ quote .Release.Namespace }}}
{{- end }}
