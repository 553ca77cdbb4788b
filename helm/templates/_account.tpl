{{/* These take (list ROOT COMPONENT). */}}

{{/* The component's serviceAccount values, as JSON. The name is empty for the namespace's default account. */}}
{{- define "lastword.accountValues" -}}
{{- $root := first . -}}
{{- $isServer := eq (last .) "server" -}}
{{- $key := $isServer | ternary "serviceAccount" "gateway.serviceAccount" -}}
{{- $given := ($isServer | ternary $root.Values $root.Values.gateway).serviceAccount -}}
{{- $name := $given.name | default "" -}}
{{- if $given.create -}}
  {{- $name = $name | default (include ($isServer | ternary "lastword.name" "lastword.front") $root) -}}
{{- else if $given.annotations -}}
  {{- fail (printf "%s.annotations needs %s.create. Annotate an existing account yourself." $key $key) -}}
{{- else if and (not $isServer) (not $name) -}}
  {{- fail "gateway.serviceAccount.create is false, so gateway.serviceAccount.name must name an existing account." -}}
{{- end -}}
{{- toJson (dict "create" $given.create "name" $name "annotations" $given.annotations) -}}
{{- end }}

{{- define "lastword.accountName" -}}
{{- (include "lastword.accountValues" . | fromJson).name -}}
{{- end }}

{{- define "lastword.account" -}}
{{- $root := first . -}}
{{- $account := include "lastword.accountValues" . | fromJson -}}
{{- if $account.create }}
{{- if and (eq (last .) "server") $root.Values.gateway.enabled }}
  {{- $gateways := include "lastword.accountValues" (list $root "gateway") | fromJson }}
  {{- if and $gateways.create (eq $gateways.name $account.name) }}
    {{- fail (printf "serviceAccount and gateway.serviceAccount both create %s. To share it, set `create` on one only." $account.name) }}
  {{- end }}
{{- end }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ quote $account.name }}
  labels: {{- include "lastword.labels" . | nindent 4 }}
  {{- with $account.annotations }}
  annotations: {{- include "lastword.textValues" . | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
