{{/*
The paths that the Ingress and the HTTPRoute open, as JSON: prefixes, exact, and coversMetrics.

It lists what is open, because the server also answers /metrics under spellings such as /%6Detrics, which a rule that
shuts one path would miss. A pass route whose first segment is not plain text leaves no choice but to open `/`.
coversMetrics then says that /metrics needs such a rule.
*/}}
{{- define "lastword.openPaths" -}}
{{- $prefixes := list "/v1" "/health" "/version" "/shutdown" "/generate" "/tokenize" "/detokenize" -}}
{{- $exact := list "/openapi.json" -}}
{{- $coversMetrics := false -}}
{{- if or .Values.gateway.enabled .Values.gateway.service .Values.engine.image -}}
  {{- /* The first segments of the routes that the gateway and `wrap` pass on. A test holds the two together. */ -}}
  {{- $prefixes = concat $prefixes (list "/v2" "/rerank" "/reranking" "/score" "/classify" "/pooling" "/generative_scoring"
    "/cohere" "/invocations" "/completion" "/completions" "/infill" "/embedding" "/embeddings" "/apply-template" "/encode") -}}
  {{- range include "lastword.passRoutes" . | fromJsonArray -}}
    {{- $segment := regexFind "^/[^/]*" . -}}
    {{- if eq . "/metrics" -}}
      {{- /* lastword answers it, whatever is passed on. */ -}}
    {{- else if and (regexMatch "^/[\\w-]+$" $segment) (ne $segment "/metrics") -}}
      {{- $prefixes = append $prefixes $segment -}}
    {{- else if regexMatch "^/[\\w.-]*$" . -}}
      {{- $exact = append $exact . -}}
    {{- else -}}
      {{- $coversMetrics = true -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- if $coversMetrics }}{{ $prefixes = list "/" }}{{ $exact = list }}{{ end -}}
{{- toJson (dict "prefixes" (uniq $prefixes) "exact" (uniq $exact) "coversMetrics" $coversMetrics) -}}
{{- end }}

{{/* The pass routes of the pods that clients call, as a JSON list. One that the chart cannot read counts as any path. */}}
{{- define "lastword.passRoutes" -}}
{{- $engine := .Values.engine -}}
{{- $args := .Values.extraArgs -}}
{{- $env := .Values.extraEnv | default list -}}
{{- if or .Values.gateway.enabled .Values.gateway.service -}}
  {{- $args = .Values.gateway.extraArgs -}}
{{- else -}}
  {{- $env = concat $env ($engine.env | default list) -}}
{{- end -}}
{{- $lists := include "lastword.flagValues" (list "--pass-route" $args) | fromJsonArray | concat ($engine.passRoutes | default list) -}}
{{- range $env -}}
  {{- if eq .name "LASTWORD_PASS_ROUTE" }}{{ $lists = empty .valueFrom | ternary (.value | default "") "/*" | append $lists }}{{ end -}}
{{- end -}}
{{- join "," $lists | nospace | splitList "," | compact | toJson -}}
{{- end }}
