{{- /* The kubelet's probes need no rule, since a pod's own node may always call it. KEDA calls only Prometheus. */ -}}
{{- if .Values.networkPolicy.enabled -}}
{{- $policy := .Values.networkPolicy -}}
{{- $prometheus := dict "key" "app.kubernetes.io/name" "operator" "In" "values" (list "prometheus" "prometheus-agent") -}}
{{- $scrapers := $policy.scrapers | default (list (dict "namespaceSelector" dict "podSelector" (dict "matchExpressions" (list $prometheus)))) -}}
{{- $sidecarPorts := get (dict "istio" (list 15020 15090) "linkerd" (list 4191) "none" list) .Values.mesh -}}
{{- $names := dict -}}
{{- if not .Values.gateway.service }}{{ $_ := include "lastword.name" . | set $names "server" }}{{ end -}}
{{- if or .Values.gateway.enabled .Values.gateway.service }}{{ $_ := include "lastword.front" . | set $names "gateway" }}{{ end -}}
{{- range $component, $name := $names }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "lastword.labels" (list $ $component) | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "lastword.selector" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {protocol: TCP, port: 8000}
      {{- if ne $name (include "lastword.front" $) }}
      from:
        - podSelector:
            matchLabels: {{- include "lastword.selector" (list $ "gateway") | nindent 14 }}
      {{- else if $policy.clients }}
      from: {{ toJson $policy.clients }}
      {{- end }}
    - ports:
        {{- range prepend $sidecarPorts 8000 }}
        - {protocol: TCP, port: {{ . }}}
        {{- end }}
      from: {{ toJson $scrapers }}
    {{- if and (eq $component "server") $.Values.engine.grpcPort }}
    # The gateway does not pass gRPC on, so its clients call these pods themselves.
    - ports:
        - {protocol: TCP, port: {{ include "lastword.grpcPort" $ }}}
      {{- with $policy.clients }}
      from: {{ toJson . }}
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}
