{{/* Short enough to take a suffix, and a StatefulSet's revision hash. */}}
{{- define "lastword.name" -}}
{{- $default := contains "lastword" .Release.Name | ternary .Release.Name (printf "%s-lastword" .Release.Name) -}}
{{- .Values.fullnameOverride | default $default | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{/* The Service that clients call. */}}
{{- define "lastword.front" -}}
{{- include "lastword.name" . }}{{ if or .Values.gateway.enabled .Values.gateway.service }}-gateway{{ end -}}
{{- end }}

{{/* The most pods that there can be behind that Service, outside a rollout. */}}
{{- define "lastword.frontReplicas" -}}
{{- if or .Values.gateway.enabled .Values.gateway.service -}}
  {{- $autoscaling := .Values.gateway.autoscaling -}}
  {{- $autoscaling.enabled | ternary $autoscaling.maxReplicas .Values.gateway.replicaCount | int -}}
{{- else -}}
  {{- .Values.autoscaling.enabled | ternary .Values.autoscaling.maxReplicas .Values.replicaCount | int -}}
{{- end -}}
{{- end }}

{{/* The component whose labels go on the objects that a release has only one of. */}}
{{- define "lastword.mainComponent" -}}
{{- empty .Values.gateway.service | ternary "server" "gateway" -}}
{{- end }}

{{/* The Service behind the gateway, as NAMESPACE/NAME, with :PORT if one was given. */}}
{{- define "lastword.backend" -}}
{{- $service := .Values.gateway.service | default (include "lastword.name" .) -}}
{{- contains "/" $service | ternary $service (printf "%s/%s" .Release.Namespace $service) -}}
{{- end }}

{{/* These take (list ROOT COMPONENT). */}}
{{- define "lastword.selector" -}}
app.kubernetes.io/name: lastword
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "lastword.labels" -}}
{{ include "lastword.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{/* The server's own rule, in milliseconds: 80% of the grace, less a reserve. */}}
{{- define "lastword.deadline" -}}
{{- sub (mul . 800) (mul . 100 | max 800 | min 5000) -}}
{{- end }}

{{/* Takes a dict of root, grace, the name of the value that set it, and waiver: the name of one that skips the check. */}}
{{- define "lastword.checkGrace" -}}
{{- $values := .root.Values -}}
{{- $needed := add $values.withdrawDelaySeconds $values.maxGenerationSeconds 5 -}}
{{- if and (not $values.allowShortGrace) (not (get $values .waiver)) (lt (include "lastword.deadline" .grace | int) (mul $needed 1000 | int)) -}}
  {{- $least := 0 -}}
  {{- range untilStep (int $needed) (mul $needed 2 | int) 1 -}}
    {{- if and (not $least) (ge (include "lastword.deadline" . | int) (mul $needed 1000 | int)) }}{{ $least = . }}{{ end -}}
  {{- end -}}
  {{- $deadline := divf (include "lastword.deadline" .grace) 1000 | include "lastword.word" -}}
  {{- fail (printf "%s is %d, so a shutdown cuts requests after %s s, but withdrawDelaySeconds + maxGenerationSeconds + 5 is %d s. The smallest grace that fits is %d. Set that, or %s." .name (int .grace) $deadline $needed $least .waiver) -}}
{{- end -}}
{{- end }}

{{/* Takes a grace. An autoscaler removes one pod at a time. Most are gone long before their grace is over. */}}
{{- define "lastword.scalingBehavior" -}}
{scaleDown: {policies: [{type: Pods, value: 1, periodSeconds: {{ min . 90 }}}]}}
{{- end }}

{{- define "lastword.devices" -}}
{{- $devices := list -}}
{{- range until (eq .mode "gpu" | ternary .gpusPerPod .workersPerPod | int) -}}
  {{- $devices = get (dict "gpu" (printf "cuda:%d" .) "cpu" "cpu" "sim" (printf "sim:%v" $.simStep)) $.mode | append $devices -}}
{{- end -}}
{{- join "," $devices -}}
{{- end }}

{{/* A value as text. Helm reads a file's numbers as floats, and would print 1000000 as 1e+06. */}}
{{- define "lastword.word" -}}
{{- if kindIs "float64" . -}}
  {{- /* From 2^53 on, a float has already lost digits. */ -}}
  {{- if or (ge . 9007199254740992.0) (le . -9007199254740992.0) -}}
    {{- fail (printf "A number near %v has more digits than Helm can keep. Put it in quotes." .) -}}
  {{- end -}}
  {{- $parts := toString . | splitList "e" -}}
  {{- $decimals := regexFind "[.][0-9]+" (first $parts) | trimPrefix "." | len -}}
  {{- $exponent := rest $parts | join "" | atoi -}}
  {{- printf "%.*f" (sub $decimals $exponent | max 0 | int) . -}}
{{- else -}}
  {{- toString . -}}
{{- end -}}
{{- end }}

{{/* Takes labels or annotations, and gives them as YAML. Kubernetes takes only text as their values. */}}
{{- define "lastword.textValues" -}}
{{- $texts := dict -}}
{{- range $name, $value := . -}}
  {{- $_ := kindIs "invalid" $value | ternary "" $value | include "lastword.word" | set $texts $name -}}
{{- end -}}
{{- toYaml $texts -}}
{{- end }}

{{/* Takes an item of a container's `env`, and gives it as JSON, with its value as text. */}}
{{- define "lastword.variable" -}}
{{- $variable := deepCopy . -}}
{{- if not (kindIs "invalid" .value) }}{{ $_ := include "lastword.word" .value | set $variable "value" }}{{ end -}}
{{- toJson $variable -}}
{{- end }}

{{/* Takes an image's values. Empty if they have no tag, whereas `default` would also pass over the tag 0. */}}
{{- define "lastword.tag" -}}
{{- kindIs "invalid" .tag | ternary "" .tag | include "lastword.word" -}}
{{- end }}

{{/* Takes (list FLAG WORDS). Gives each value that the words give that flag, as a JSON list. */}}
{{- define "lastword.flagValues" -}}
{{- $flag := first . -}}
{{- $found := list -}}
{{- $previous := "" -}}
{{- range last . -}}
  {{- $word := include "lastword.word" . -}}
  {{- if eq $previous $flag -}}
    {{- $found = append $found $word -}}
  {{- else if hasPrefix (print $flag "=") $word -}}
    {{- $found = trimPrefix (print $flag "=") $word | append $found -}}
  {{- end -}}
  {{- $previous = $word -}}
{{- end -}}
{{- toJson $found -}}
{{- end }}

{{/* Takes (list FIELD ITEMS). Of the items that share that field's value, only the last stays. */}}
{{- define "lastword.lastWins" -}}
{{- $field := first . -}}
{{- $seen := list -}}
{{- $kept := list -}}
{{- range reverse (last .) -}}
  {{- if not (has (get . $field) $seen) }}{{ $kept = prepend $kept . }}{{ end -}}
  {{- $seen = get . $field | append $seen -}}
{{- end -}}
{{- toYaml $kept -}}
{{- end }}

{{/* Label matchers for this release's series. */}}
{{- define "lastword.series" -}}
{{- .Values.alerts.selector | default (printf "job=\"%s/%s\"" .Release.Namespace (include "lastword.name" .)) -}}
{{- end }}
