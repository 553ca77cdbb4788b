{{- /* With scaleToZero, KEDA makes the servers' HPA. */ -}}
{{- if and .Values.autoscaling.enabled (not .Values.gateway.service) (not .Values.scaleToZero.enabled) -}}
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
        target: {type: AverageValue, averageValue: {{ include "lastword.word" .Values.autoscaling.target | quote }}}
  behavior: {{ include "lastword.scalingBehavior" .Values.gracePeriodSeconds }}
{{- end }}
{{- $gateway := .Values.gateway }}
{{- if and $gateway.autoscaling.enabled (or $gateway.enabled $gateway.service) }}
{{- $resources := include "lastword.gatewayResources" . | fromJson }}
{{- if not (or ($resources.requests).cpu ($resources.limits).cpu) }}
  {{- fail "gateway.autoscaling aims for a share of the CPU request, so it needs gateway.resources.requests.cpu." }}
{{- end }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "lastword.front" . }}
  labels: {{- include "lastword.labels" (list . "gateway") | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "lastword.front" . }}}
  minReplicas: {{ int $gateway.autoscaling.minReplicas }}
  maxReplicas: {{ include "lastword.frontReplicas" . }}
  metrics:
    # The container's own use, which leaves a mesh's sidecar out.
    - type: ContainerResource
      containerResource:
        name: cpu
        container: lastword
        target: {type: Utilization, averageUtilization: {{ int $gateway.autoscaling.targetCPUUtilization }}}
  behavior: {{ include "lastword.scalingBehavior" $gateway.gracePeriodSeconds }}
{{- end }}
