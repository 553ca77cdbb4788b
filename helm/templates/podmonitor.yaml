{{- if .Values.podMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "lastword.name" . }}
  labels:
    {{- include "lastword.labels" (list . (include "lastword.mainComponent" .)) | nindent 4 }}
    {{- with .Values.podMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: lastword
      app.kubernetes.io/instance: {{ quote .Release.Name }}
  podMetricsEndpoints:
    - {port: http, path: /metrics, interval: {{ .Values.podMonitor.interval }}}
{{- end }}
