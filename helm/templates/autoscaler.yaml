{{- if and .Values.autoscaling.enabled (not .Values.gateway.service) -}}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "lastword.name" . }}
  labels: {{- include "lastword.labels" (list . "server") | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: {{ .Values.workload }}, name: {{ include "lastword.name" . }}}
  minReplicas: {{ int .Values.autoscaling.minReplicas }}
  maxReplicas: {{ int .Values.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: {{ quote .Values.autoscaling.metric }}}
        target: {type: AverageValue, averageValue: {{ quote .Values.autoscaling.target }}}
  behavior:
    scaleDown:
      policies:
        - {type: Pods, value: 1, periodSeconds: {{ min .Values.gracePeriodSeconds 1800 }}}
{{- end }}
