{{- if .Values.httpRoute.enabled -}}
{{- $route := .Values.httpRoute -}}
{{- if not $route.parentRefs -}}
  {{- fail "httpRoute.enabled needs httpRoute.parentRefs, such as [{name: public, namespace: gateways}]." -}}
{{- end -}}
{{- $open := include "lastword.openPaths" . | fromJson -}}
{{- $paths := list -}}
{{- range $open.prefixes }}{{ $paths = dict "type" "PathPrefix" "value" . | append $paths }}{{ end -}}
{{- range $open.exact }}{{ $paths = dict "type" "Exact" "value" . | append $paths }}{{ end -}}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: {{ include "lastword.name" . }}
  labels: {{- include "lastword.labels" (list . (include "lastword.mainComponent" .)) | nindent 4 }}
  {{- with $route.annotations }}
  annotations: {{- include "lastword.textValues" . | nindent 4 }}
  {{- end }}
spec:
  parentRefs: {{ toJson $route.parentRefs }}
  {{- with $route.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    {{- /* Older releases of the Gateway API allow a rule only 8 matches. */}}
    {{- range chunk 8 $paths }}
    - matches:
        {{- range . }}
        - path: {{ toJson . }}
        {{- end }}
      backendRefs:
        - {name: {{ include "lastword.front" $ }}, port: {{ int $.Values.service.port }}}
      {{- /* It covers the whole stream, and Envoy's default is 15 s. */}}
      {{- with $route.timeout }}
      timeouts: {request: {{ quote . }}}
      {{- end }}
    {{- end }}
    {{- if $open.coversMetrics }}
    # A rule with no backend answers with an error.
    - matches:
        - path: {type: Exact, value: /metrics}
    {{- end }}
{{- end }}
