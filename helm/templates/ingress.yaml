{{- if .Values.ingress.enabled -}}
{{- /* A request that is not streamed gets no byte while it is held. */ -}}
{{- $timeout := include "lastword.holdSeconds" . | add 3600 | toString -}}
{{- $open := .Values.ingress.exposeMetrics | ternary (dict "prefixes" (list "/")) (include "lastword.openPaths" . | fromJson) -}}
{{- $backend := dict "service" (dict "name" (include "lastword.front" .) "port" (dict "name" "http")) | toJson -}}
{{- $streaming := dict
  "nginx.ingress.kubernetes.io/proxy-buffering" "off"
  "nginx.ingress.kubernetes.io/proxy-read-timeout" $timeout
  "nginx.ingress.kubernetes.io/proxy-body-size" "16m" -}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "lastword.name" . }}
  labels: {{- include "lastword.labels" (list . (include "lastword.mainComponent" .)) | nindent 4 }}
  annotations: {{- merge (include "lastword.textValues" .Values.ingress.annotations | fromYaml) $streaming | toYaml | nindent 4 }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .Values.ingress.tlsSecret }}
  tls:
    - {secretName: {{ quote . }}, hosts: {{ list $.Values.ingress.host | compact | toJson }}}
  {{- end }}
  rules:
    - host: {{ quote .Values.ingress.host }}
      http:
        paths:
          {{- range $open.prefixes }}
          - {path: {{ quote . }}, pathType: Prefix, backend: {{ $backend }}}
          {{- end }}
          {{- /* ingress-nginx refuses a dot in a path of the other two types. */}}
          {{- range $open.exact }}
          - {path: {{ quote . }}, pathType: {{ contains "." . | ternary "ImplementationSpecific" "Exact" }}, backend: {{ $backend }}}
          {{- end }}
          {{- if $open.coversMetrics }}
          - {path: /metrics, pathType: Exact, backend: {service: {name: {{ include "lastword.name" . }}-closed, port: {name: http}}}}
---
# An Ingress cannot refuse a path, but it can send one to a Service that has no pods.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "lastword.name" . }}-closed
  labels: {{- include "lastword.labels" (list . (include "lastword.mainComponent" .)) | nindent 4 }}
spec:
  ports:
    - {name: http, port: 8000}
          {{- end }}
{{- end }}
