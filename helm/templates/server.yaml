{{- $engine := .Values.engine -}}
{{- if and $engine.command (not $engine.image) -}}
  {{- fail "engine.command needs engine.image, such as vllm/vllm-openai:v0.35.0." -}}
{{- end -}}
{{- if and $engine.grpcPort (not $engine.image) -}}
  {{- fail "engine.grpcPort needs engine.image: only `lastword wrap` passes gRPC on." -}}
{{- end -}}
{{- if and $engine.image .Values.gateway.service -}}
  {{- fail "gateway.service installs only a gateway, so engine.image would not run. For a gateway in front of engine.image, set gateway.enabled instead." -}}
{{- end -}}
{{- if not .Values.gateway.service -}}
{{- include "lastword.checkGrace" (dict "root" . "grace" .Values.gracePeriodSeconds "name" "gracePeriodSeconds" "waiver" "allowShortServerGrace") -}}
{{- $name := include "lastword.name" . -}}
{{- $self := list . "server" -}}
{{- $model := .Values.model -}}
{{- $args := list "serve"
  (printf "--model=%s" (empty $model.volume | ternary $model.id (printf "/model/%s" $model.path)))
  (printf "--revision=%s" $model.revision)
  (printf "--served-model-name=%s" ($model.servedName | default $model.id))
  (printf "--devices=%s" (include "lastword.devices" .Values))
  (printf "--max-num-seqs=%d" (int .Values.maxNumSeqs))
  (printf "--max-queue=%d" (int .Values.maxQueue)) -}}
{{- if .Values.kvCache.volume -}}
  {{- if $engine.image -}}
    {{- fail "kvCache.volume is for lastword's own engine, and would stay empty with engine.image." -}}
  {{- end -}}
  {{- $args = append $args "--kv-cache-dir=/kv-cache" -}}
  {{- with .Values.kvCache.size }}{{ $args = append $args (printf "--kv-cache-dir-size=%s" .) }}{{ end -}}
{{- end -}}
{{- $args = concat $args .Values.extraArgs -}}
{{- if $engine.image }}{{ $args = include "lastword.wrapArgs" . | fromJsonArray }}{{ end -}}
{{- $resources := deepCopy .Values.resources -}}
{{- if eq .Values.mode "gpu" }}
  {{- $resources = mergeOverwrite $resources (dict "limits" (dict .Values.gpuResource (int .Values.gpusPerPod))) }}
{{- end -}}
apiVersion: apps/v1
kind: {{ .Values.workload }}
metadata:
  name: {{ $name }}
  labels: {{- include "lastword.labels" $self | nindent 4 }}
spec:
  {{- if not (or .Values.autoscaling.enabled .Values.scaleToZero.enabled) }}
  replicas: {{ int .Values.replicaCount }}
  {{- end }}
  selector:
    matchLabels: {{- include "lastword.selector" $self | nindent 6 }}
  {{- if eq .Values.workload "StatefulSet" }}
  serviceName: {{ $name }}-headless
  podManagementPolicy: Parallel
  {{- else }}
  {{- $surge := .Values.rollout.maxSurge }}
  {{- if kindIs "invalid" $surge }}{{ $surge = eq .Values.mode "gpu" | ternary 0 1 }}{{ end }}
  {{- $unavailable := .Values.rollout.maxUnavailable }}
  {{- if kindIs "invalid" $unavailable }}{{ $unavailable = has (toString $surge) (list "0" "0%") | ternary 1 0 }}{{ end }}
  # A new pod may have to wait for an old one's GPU, and then load its model.
  progressDeadlineSeconds: {{ add .Values.gracePeriodSeconds .Values.startupSeconds 300 }}
  strategy:
    rollingUpdate: {maxSurge: {{ include "lastword.word" $surge }}, maxUnavailable: {{ include "lastword.word" $unavailable }}}
  {{- end }}
  template:
    {{- include "lastword.pod" (dict "root" . "component" "server" "grace" .Values.gracePeriodSeconds
      "image" .Values.image "args" $args "resources" $resources "own" .Values
      "engine" (empty $engine.image | ternary dict $engine)) | nindent 4 }}
---
{{ include "lastword.serviceAndBudget" (append $self $name) }}
{{- include "lastword.account" $self }}
{{- if eq .Values.workload "StatefulSet" }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-headless
  labels: {{- include "lastword.labels" $self | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "lastword.selector" $self | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
    {{- if $engine.grpcPort }}
    - {name: grpc, port: {{ include "lastword.grpcPort" . }}, targetPort: grpc, appProtocol: kubernetes.io/h2c}
    {{- end }}
{{- end }}
{{- end }}
