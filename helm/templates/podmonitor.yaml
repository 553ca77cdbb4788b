{{- if .Values.podMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "lastword.name" . }}
  labels:
    {{- include "lastword.labels" (list . (include "lastword.mainComponent" .)) | nindent 4 }}
    {{- with .Values.podMonitor.labels }}{{ include "lastword.textValues" . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: lastword
      app.kubernetes.io/instance: {{ quote .Release.Name }}
  podMetricsEndpoints:
    {{- if .Values.podMonitor.throughSidecar }}
    {{- if ne .Values.mesh "istio" }}{{ fail "podMonitor.throughSidecar needs `mesh: istio`." }}{{ end }}
    - port: http
      path: /stats/prometheus
      interval: {{ .Values.podMonitor.interval }}
      # The port of Istio's agent, which takes plain HTTP, is not among the pod's named ones.
      relabelings:
        - {action: replace, sourceLabels: [__address__], regex: '(.+):\d+', replacement: "${1}:15020", targetLabel: __address__}
    {{- else }}
    - {port: http, path: /metrics, interval: {{ .Values.podMonitor.interval }}}
    {{- end }}
{{- end }}
