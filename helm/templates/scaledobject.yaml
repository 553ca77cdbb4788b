{{- if .Values.scaleToZero.enabled -}}
{{- $prometheus := .Values.scaleToZero.prometheus -}}
{{- $autoscaling := .Values.autoscaling -}}
{{- if .Values.gateway.service -}}
  {{- fail "gateway.service installs no servers, so scaleToZero has none to scale." -}}
{{- else if not .Values.gateway.enabled -}}
  {{- fail "scaleToZero needs gateway.enabled: the gateway holds requests while a server starts." -}}
{{- else if not $prometheus.url -}}
  {{- fail "scaleToZero needs scaleToZero.prometheus.url, such as http://prometheus-operated.monitoring:9090." -}}
{{- else if not (or .Values.podMonitor.enabled .Values.alerts.selector) -}}
  {{- fail "scaleToZero needs Prometheus to scrape the pods. Set podMonitor.enabled, or alerts.selector to the labels that your own scrape gives them." -}}
{{- end -}}
{{- $fewest := $autoscaling.enabled | ternary $autoscaling.minReplicas .Values.replicaCount | int -}}
{{- if not $fewest -}}
  {{- fail "With scaleToZero, replicaCount is the number of pods while there are requests, so it cannot be 0." -}}
{{- end -}}
{{- $series := printf "{%s}" (include "lastword.series" .) -}}
{{- $idle := int .Values.scaleToZero.idleSeconds -}}
{{- /*
These are 1 or 0, so they choose between some pods and none, and never ask for more pods. With no series they are errors,
on which KEDA scales nothing: a lost scrape must not look like an idle gateway.
*/ -}}
{{- $isAwake := dict "threshold" "1" "ignoreNullValues" "false" -}}
{{- $triggers := dict
  "held" (merge (dict "query" (printf "sum(lastword_gateway_requests_held%s) > bool 0" $series)) $isAwake)
  "in-flight" (merge (dict "query" (printf "sum(lastword_requests_in_flight%s) > bool 0" $series)) $isAwake)
  "recent" (merge (dict "query" (printf "sum(increase(lastword_requests_total%s[%ds])) > bool 0" $series $idle)) $isAwake) -}}
{{- if $autoscaling.enabled -}}
  {{- $target := include "lastword.word" $autoscaling.target -}}
  {{- if not (regexMatch "^[0-9]*[.]?[0-9]+$" $target) -}}
    {{- fail (printf "autoscaling.target is %s, but KEDA takes only a plain number, such as 0.5." $target) -}}
  {{- end -}}
  {{- /* It never counts as activity, because a metric such as a cache's use need not fall to 0. */ -}}
  {{- $_ := dict "query" (printf "sum(%s%s)" $autoscaling.metric $series) "threshold" $target "activationThreshold" "1e18" | set $triggers "load" -}}
{{- end -}}
{{- $shared := dict "serverAddress" (trimSuffix "/" $prometheus.url) -}}
{{- range $name, $value := $prometheus.metadata }}{{ $_ := include "lastword.word" $value | set $shared $name }}{{ end -}}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ include "lastword.name" . }}
  labels: {{- include "lastword.labels" (list . "server") | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: {{ .Values.workload }}, name: {{ include "lastword.name" . }}}
  idleReplicaCount: 0
  minReplicaCount: {{ $fewest }}
  maxReplicaCount: {{ $autoscaling.enabled | ternary $autoscaling.maxReplicas $fewest | int }}
  pollingInterval: 5
  # Short, because the trigger `recent` has already waited for idleSeconds.
  cooldownPeriod: 30
  # A new release gets to load its model once, which shows that it can.
  initialCooldownPeriod: {{ int .Values.startupSeconds }}
  advanced:
    # An HPA never scales up from 0, so the chart's own must find pods if scaleToZero is turned off.
    restoreToOriginalReplicaCount: {{ $autoscaling.enabled }}
    horizontalPodAutoscalerConfig:
      # KEDA's own choice of name can be too long.
      name: {{ include "lastword.name" . }}-keda
      behavior: {{ include "lastword.scalingBehavior" .Values.gracePeriodSeconds }}
  triggers:
    {{- range $name, $metadata := $triggers }}
    - name: {{ $name }}
      type: prometheus
      metadata: {{- merge $metadata $shared | toYaml | nindent 8 }}
      {{- with $prometheus.authenticationRef }}
      authenticationRef: {{ toJson . }}
      {{- end }}
    {{- end }}
{{- end }}
