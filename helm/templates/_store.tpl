{{/* Not empty if the user has given a store's URL. */}}
{{- define "lastword.hasOwnStore" -}}
{{- .Values.store.url.name -}}
{{- range .Values.extraEnv }}{{ if eq .name "LASTWORD_STORE" }}true{{ end }}{{ end -}}
{{- end }}

{{/* Not empty if the chart runs one. */}}
{{- define "lastword.hasValkey" -}}
{{- if and .Values.store.valkey.enabled (not (include "lastword.hasOwnStore" .)) }}true{{ end -}}
{{- end }}

{{/* The component that clients call. */}}
{{- define "lastword.frontComponent" -}}
{{- if or .Values.gateway.enabled .Values.gateway.service }}gateway{{ else }}server{{ end -}}
{{- end }}

{{/* Takes (list ROOT VARIABLE KEY). Gives an item of a container's `env`, from the internal Secret. */}}
{{- define "lastword.internalVariable" -}}
{{- $name := (first .).Values.secrets.internal.name | default (printf "%s-internal" (include "lastword.name" (first .))) -}}
{name: {{ index . 1 }}, valueFrom: {secretKeyRef: {name: {{ quote $name }}, key: {{ last . }}}}}
{{- end }}

{{/* The variables of the pods that clients call. */}}
{{- define "lastword.storeEnv" -}}
{{- $store := .Values.store -}}
{{- if $store.url.name }}
- {name: LASTWORD_STORE, valueFrom: {secretKeyRef: {{ toJson $store.url }}}}
{{- else if include "lastword.hasValkey" . }}
- {{ include "lastword.internalVariable" (list . "VALKEY_PASSWORD" "store-password") }}
- {name: LASTWORD_STORE, value: "redis://:$(VALKEY_PASSWORD)@{{ include "lastword.name" . }}-store.{{ .Release.Namespace }}.svc:6379"}
{{- end }}
{{- range $name, $value := dict "LASTWORD_STORE_RETENTION" $store.retention "LASTWORD_STORE_SIZE" $store.size "LASTWORD_MAX_STORED_RESPONSE" $store.maxResponse }}
{{- if $value }}
- {name: {{ $name }}, value: {{ quote $value }}}
{{- end }}
{{- end }}
{{- end }}
