{{- /*
`helm upgrade --reuse-values` gives a release none of the defaults that are newer than its first chart. This names a
value that the templates need and that is missing, where they would fail with a nil pointer or render a zero. Helm
renders templates in reverse order of name, so this one comes first.
*/ -}}
{{- range list "engine" "kvCache" "store.url.key" "store.valkey" "secrets.apiKeys" "secrets.internal" "serviceAccount.create" "gateway.serviceAccount.create"
  "gateway.autoscaling.enabled" "gateway.autoscaling.minReplicas" "gateway.autoscaling.maxReplicas"
  "gateway.autoscaling.targetCPUUtilization" "ingress.exposeMetrics" "httpRoute.timeout" "networkPolicy"
  "scaleToZero.idleSeconds" "scaleToZero.prometheus" -}}
  {{- $path := . -}}
  {{- $value := $.Values -}}
  {{- range splitList "." $path -}}
    {{- $value = index $value . -}}
    {{- if kindIs "invalid" $value -}}
      {{- fail (printf "The value %s is missing. Upgrade once with --reset-then-reuse-values in place of --reuse-values, or remove the null that you gave it." $path) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
