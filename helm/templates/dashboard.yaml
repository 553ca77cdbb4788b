{{- if .Values.dashboard.enabled -}}
{{- $panels := list -}}
{{- $has := dict "server" (empty .Values.gateway.service) "gateway" (ne (include "lastword.front" .) (include "lastword.name" .)) -}}
{{- /* Only a server has workers. The window covers one that has gone, whose requests a rate still shows. */ -}}
{{- $notServers := " unless on (instance, pod) last_over_time(lastword_workers_ready{SERIES}[$__rate_interval])" -}}
{{- $frontOnly := and $has.server $has.gateway | ternary $notServers "" -}}
{{- $shown := list -}}
{{- range .Files.Get "panels.yaml" | fromYamlArray -}}
  {{- $fits := true -}}
  {{- range .needs }}{{ $fits = and $fits (get $has .) }}{{ end -}}
  {{- if $fits }}{{ $shown = append $shown . }}{{ end -}}
{{- end -}}
{{- range $at, $panel := $shown -}}
  {{- $panels = append $panels (dict "id" (add1 $at) "type" "timeseries" "title" $panel.title
    "datasource" (dict "type" "prometheus" "uid" "${source}")
    "gridPos" (dict "w" 8 "h" 8 "x" (mod $at 3 | mul 8) "y" (div $at 3 | mul 8))
    "fieldConfig" (dict "defaults" (dict "unit" ($panel.unit | default "short")) "overrides" list)
    "targets" (list (dict "refId" "A" "legendFormat" $panel.legend
      "expr" ($panel.expr | replace " FRONT_ONLY" $frontOnly | replace "SERIES" (include "lastword.series" $))))) -}}
{{- end -}}
{{- $title := printf "%s/%s" .Release.Namespace (include "lastword.name" .) -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "lastword.name" . }}-dashboard
  labels:
    {{- include "lastword.labels" (list . (include "lastword.mainComponent" .)) | nindent 4 }}
    grafana_dashboard: "1"
data:
  {{ replace "/" "-" $title }}.json: |
    {{- dict "title" $title "uid" (sha1sum $title) "schemaVersion" 39 "refresh" "10s" "panels" $panels
      "time" (dict "from" "now-1h" "to" "now")
      "templating" (dict "list" (list (dict "name" "source" "type" "datasource" "query" "prometheus")))
      | toPrettyJson | nindent 4 }}
{{- end }}
