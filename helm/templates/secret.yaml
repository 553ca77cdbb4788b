{{- if not .Values.secrets.internal.name -}}
{{- $name := printf "%s-internal" (include "lastword.name" .) -}}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict -}}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "lastword.labels" (list . (include "lastword.mainComponent" .)) | nindent 4 }}
# A tool that cannot look the last one up would otherwise change the password under the running pods.
immutable: true
data:
  {{- range list "gateway-token" "store-password" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
