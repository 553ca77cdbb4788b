{{- if .Values.dashboard.enabled -}}
{{- $panels := list -}}
{{- $shown := list -}}
{{- range .Files.Get "panels.yaml" | fromYamlArray -}}
  {{- if or (not .only) (eq .only (include "lastword.mainComponent" $)) }}{{ $shown = append $shown . }}{{ end -}}
{{- end -}}
{{- range $at, $panel := $shown -}}
  {{- $panels = append $panels (dict "id" (add1 $at) "type" "timeseries" "title" $panel.title
    "datasource" (dict "type" "prometheus" "uid" "${source}")
    "gridPos" (dict "w" 8 "h" 8 "x" (mod $at 3 | mul 8) "y" (div $at 3 | mul 8))
    "fieldConfig" (dict "defaults" (dict "unit" ($panel.unit | default "short")) "overrides" list)
    "targets" (list (dict "refId" "A" "legendFormat" $panel.legend
      "expr" (replace "SERIES" (include "lastword.series" $) $panel.expr)))) -}}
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
