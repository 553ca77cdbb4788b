{{/* Takes the same dict as the pod. Gives the annotations that keep a mesh's sidecar up until the last answer has left. */}}
{{- define "lastword.meshAnnotations" -}}
{{- $values := .root.Values -}}
{{- $grace := printf "%ds" (int .grace) -}}
{{- if eq $values.mesh "istio" -}}
{{- /*
An ordinary sidecar waits for MINIMUM_DRAIN_DURATION, and then leaves as soon as it has no connection. So that must cover
the withdraw delay, and the 5 s by which traffic can lengthen it. A native sidecar outlives the server in any case.
*/ -}}
{{- $withdraw := add $values.withdrawDelaySeconds 5 | min .grace | printf "%ds" -}}
{{- $variables := dict "EXIT_ON_ZERO_ACTIVE_CONNECTIONS" "true" "MINIMUM_DRAIN_DURATION" $withdraw -}}
proxy.istio.io/config: {{ dict "holdApplicationUntilProxyStarts" true "terminationDrainDuration" $grace "proxyMetadata" $variables | toJson | quote }}
{{- if $values.podMonitor.throughSidecar }}
prometheus.istio.io/merge-metrics: "true"
prometheus.io/scrape: "true"
prometheus.io/port: "8000"
prometheus.io/path: /metrics
{{- end }}
{{- else if eq $values.mesh "linkerd" -}}
{{- /* Linkerd has had three names for this, and reads the newest that it knows. A user's choice under any goes to all. */ -}}
{{- $names := list -}}
{{- $native := "true" -}}
{{- range list "config.alpha" "config.beta" "config" -}}
  {{- $name := printf "%s.linkerd.io/proxy-enable-native-sidecar" . -}}
  {{- $names = append $names $name -}}
  {{- $native = dig $name $native ($values.podAnnotations | default dict) -}}
{{- end -}}
linkerd.io/inject: enabled
config.linkerd.io/shutdown-grace-period: {{ $grace }}
{{- range $names }}
{{ . }}: {{ quote $native }}
{{- end }}
{{- end -}}
{{- end }}
