{{/* The arguments of `lastword gateway`, as a JSON list. */}}
{{- define "lastword.gatewayArgs" -}}
{{- $extra := .Values.gateway.extraArgs | default list -}}
{{- $args := list "gateway" (printf "--service=%s" (include "lastword.backend" .)) -}}
{{- if .Values.engine.image -}}
  {{- range .Values.engine.passRoutes }}{{ $args = printf "--pass-route=%s" . | append $args }}{{ end -}}
{{- else if not .Values.gateway.service -}}
  {{- $names := include "lastword.flagValues" (list "--served-model-name" .Values.extraArgs) | fromJsonArray -}}
  {{- $name := last $names | default .Values.model.servedName | default .Values.model.id -}}
  {{- $given := include "lastword.flagValues" (list "--served-model-name" $extra) | fromJsonArray -}}
  {{- /* The gateway would split a name at its comma. Given none, it learns the name from a pod. */ -}}
  {{- if not (or $given (contains "," $name)) -}}
    {{- $args = printf "--served-model-name=%s" $name | append $args -}}
  {{- end -}}
{{- end -}}
{{- with include "lastword.holdSeconds" . -}}
  {{- if include "lastword.flagValues" (list "--hold-timeout" $extra) | fromJsonArray -}}
    {{- fail "With scaleToZero, set scaleToZero.holdSeconds in place of --hold-timeout in gateway.extraArgs." -}}
  {{- end -}}
  {{- $args = printf "--hold-timeout=%ss" . | append $args -}}
{{- else -}}
  {{- $values := .Values -}}
  {{- $fewest := $values.autoscaling.enabled | ternary $values.autoscaling.minReplicas $values.replicaCount | int -}}
  {{- if and (eq $fewest 1) (not $values.gateway.service) -}}
    {{- /* With no spare GPU, a request waits for the only pod's answers to end, and then for its successor to load. */ -}}
    {{- $args = printf "--hold-timeout=%ds" (add $values.gracePeriodSeconds $values.startupSeconds) | append $args -}}
  {{- end -}}
{{- end -}}
{{- range $extra }}{{ $args = include "lastword.word" . | append $args }}{{ end -}}
{{- toJson $args -}}
{{- end }}

{{/* Takes (list ROOT NAMESPACE). Gives the names of the gateway's Services there, as a JSON list. */}}
{{- define "lastword.servicesIn" -}}
{{- $root := first . -}}
{{- $namespace := last . -}}
{{- $args := include "lastword.gatewayArgs" $root | fromJsonArray -}}
{{- $names := list -}}
{{- /* A --service in gateway.extraArgs replaces the chart's. */ -}}
{{- range include "lastword.flagValues" (list "--service" $args) | fromJsonArray | last | nospace | splitList "," | compact -}}
  {{- $parts := splitList ":" . | first | splitList "/" -}}
  {{- if eq (initial $parts | first | default $root.Release.Namespace) $namespace }}{{ $names = last $parts | append $names }}{{ end -}}
{{- end -}}
{{- uniq $names | toJson -}}
{{- end }}

{{/* How long the gateway holds a request for a cold start. Empty without scaleToZero. */}}
{{- define "lastword.holdSeconds" -}}
{{- if .Values.scaleToZero.enabled -}}
  {{- $startup := int .Values.startupSeconds -}}
  {{- $hold := .Values.scaleToZero.holdSeconds | default (add $startup 300) | int -}}
  {{- if le $hold $startup -}}
    {{- fail (printf "scaleToZero.holdSeconds is %d, but a pod may take startupSeconds, which is %d, to load. Raise the one or lower the other." $hold $startup) -}}
  {{- end -}}
  {{- $hold -}}
{{- end -}}
{{- end }}

{{/*
The default is for 1,000 streams and a full embedded store, by docs/performance.md. It is not in values.yaml, where Helm
would merge it with a user's limits, and could put a request above its limit.
*/}}
{{- define "lastword.gatewayResources" -}}
{{- .Values.gateway.resources | default (dict "requests" (dict "cpu" "250m" "memory" "128Mi")) | toJson -}}
{{- end }}
