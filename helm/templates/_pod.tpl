{{/*
A pod that shuts down by lastword's cascade. Takes a dict of root, component, grace, image, args, resources, and
own, which holds the component's own values. With engine too, it runs in that engine's image.
*/}}
{{- define "lastword.pod" -}}
{{- $values := .root.Values -}}
{{- $isServer := eq .component "server" -}}
{{- $image := printf "%s:%s" .image.repository (include "lastword.tag" .image | default .root.Chart.AppVersion) -}}
{{- $program := empty .engine | ternary "lastword" "/lastword/lastword" -}}
{{- $storage := include "lastword.storage" . | fromYaml -}}
metadata:
  labels:
    {{- include "lastword.labels" (list .root .component) | nindent 4 }}
    {{- with $values.podLabels }}{{ include "lastword.textValues" . | nindent 4 }}{{ end }}
    {{- if eq $values.mesh "istio" }}
    sidecar.istio.io/inject: "true"
    {{- end }}
  annotations:
    kubectl.kubernetes.io/default-container: lastword
    {{- with merge (include "lastword.textValues" $values.podAnnotations | fromYaml) (include "lastword.meshAnnotations" . | fromYaml) }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  terminationGracePeriodSeconds: {{ int .grace }}
  # A Service's variables, such as LASTWORD_PORT, would look like flags.
  enableServiceLinks: false
  {{- with include "lastword.accountName" (list .root .component) }}
  serviceAccountName: {{ quote . }}
  {{- end }}
  automountServiceAccountToken: {{ or (not $isServer) $values.serviceAccount.automountToken false }}
  securityContext: {{- toYaml $values.podSecurityContext | nindent 4 }}
  {{- range $name, $value := merge (pick .own "runtimeClassName" "priorityClassName" "tolerations" "affinity") (pick $values "imagePullSecrets") }}
  {{- with $value }}
  {{ $name }}: {{ toJson . }}
  {{- end }}
  {{- end }}
  {{- with .own.nodeSelector }}
  nodeSelector: {{- include "lastword.textValues" . | nindent 4 }}
  {{- end }}
  {{- if $values.spreadOverNodes }}
  topologySpreadConstraints:
    - topologyKey: kubernetes.io/hostname
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {{- include "lastword.selector" (list .root .component) | nindent 10 }}
  {{- end }}
  {{- if or .engine .own.initContainers }}
  initContainers:
  {{- end }}
  {{- if .engine }}
    - name: copy-lastword
      image: {{ quote $image }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      command: [cp, /usr/local/bin/lastword, {{ $program }}]
      resources: {{ include "lastword.copyResources" .root }}
      securityContext: {{- toYaml $values.securityContext | nindent 8 }}
      volumeMounts:
        - {name: lastword-program, mountPath: /lastword}
  {{- end }}
  {{- range .own.initContainers }}
    - {{ hasKey . "securityContext" | ternary . (merge (dict "securityContext" $values.securityContext) .) | include "lastword.initContainer" }}
  {{- end }}
  containers:
    - name: lastword
      image: {{ (.engine).image | default $image | quote }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      {{- if .engine }}
      command: [{{ $program }}]
      {{- end }}
      args:
        {{- range .args }}
        - {{ include "lastword.word" . | quote }}
        {{- end }}
      env:
        {{- if .engine }}
        {{- include "lastword.lastWins" (list "name" (include "lastword.env" . | fromYamlArray)) | nindent 8 }}
        {{- else }}
        {{- include "lastword.env" . | nindent 8 }}
        {{- end }}
      ports:
        - {name: http, containerPort: 8000}
        {{- if (.engine).grpcPort }}
        - {name: grpc, containerPort: {{ include "lastword.grpcPort" . }}}
        {{- end }}
      startupProbe:
        httpGet: {path: /health/ready, port: http}
        periodSeconds: 1
        failureThreshold: {{ int $values.startupSeconds }}
      # A drain by hand is noticed only here: within 2 s, and so within the withdraw delay.
      readinessProbe:
        httpGet: {path: /health/ready, port: http}
        periodSeconds: 1
        timeoutSeconds: 3
        failureThreshold: 2
      livenessProbe:
        httpGet: {path: /health/live, port: http}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 6
      {{- if $values.preStop.enabled }}
      lifecycle:
        preStop:
          exec:
            command: [{{ $program }}, drain, --terminating]
      {{- end }}
      resources: {{ toJson .resources }}
      securityContext: {{- toYaml $values.securityContext | nindent 8 }}
      {{- with $storage.mounts }}
      volumeMounts: {{- toYaml . | nindent 8 }}
      {{- end }}
  {{- with $storage.volumes }}
  volumes: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{/* Takes a user's init container, and gives it as JSON, with its words and its variables as text. */}}
{{- define "lastword.initContainer" -}}
{{- $container := deepCopy . -}}
{{- range $field, $given := pick . "command" "args" -}}
  {{- $words := list -}}
  {{- range $given }}{{ $words = include "lastword.word" . | append $words }}{{ end -}}
  {{- $_ := set $container $field $words -}}
{{- end -}}
{{- $variables := list -}}
{{- range .env }}{{ $variables = include "lastword.variable" . | fromJson | append $variables }}{{ end -}}
{{- with $variables }}{{ $_ := set $container "env" . }}{{ end -}}
{{- toJson $container -}}
{{- end }}

{{/* Takes the same dict as the pod. Gives its mounts and volumes. */}}
{{- define "lastword.storage" -}}
{{- $storage := dict "mounts" list "volumes" list -}}
{{- if .engine -}}
  {{- $storage = include "lastword.engineStorage" .root | fromYaml -}}
{{- else if eq .component "server" -}}
  {{- $storage = include "lastword.serverStorage" .root.Values | fromYaml -}}
{{- end -}}
{{- $keys := .root.Values.secrets.apiKeys -}}
{{- if $keys.name -}}
  {{- /* The whole folder, since the kubelet never updates a subPath. */ -}}
  {{- $_ := dict "name" "api-keys" "mountPath" "/api-keys" "readOnly" true | append $storage.mounts | set $storage "mounts" -}}
  {{- $secret := dict "secretName" $keys.name "items" (list (dict "key" $keys.key "path" "keys")) -}}
  {{- $_ := dict "name" "api-keys" "secret" $secret | append $storage.volumes | set $storage "volumes" -}}
{{- end -}}
{{- $mounts := concat $storage.mounts (.own.extraVolumeMounts | default list) -}}
{{- $volumes := concat $storage.volumes (.own.extraVolumes | default list) -}}
{{- $names := list -}}
{{- range $volumes -}}
  {{- if has .name $names -}}
    {{- fail (printf "The %s's pods would have two volumes named %s. Give yours another name." $.component .name) -}}
  {{- end -}}
  {{- $names = append $names .name -}}
{{- end -}}
mounts: {{- include "lastword.lastWins" (list "mountPath" $mounts) | nindent 2 }}
volumes: {{ toJson $volumes }}
{{- end }}

{{/* Takes the values. */}}
{{- define "lastword.serverStorage" -}}
mounts:
  - {name: cache, mountPath: /cache}
  {{- if .model.volume }}
  - {name: model, mountPath: /model, readOnly: true}
  {{- end }}
  {{- if .kvCache.volume }}
  - {name: kv-cache, mountPath: /kv-cache}
  {{- end }}
volumes:
  - {{ merge (dict "name" "cache") (.model.cacheVolume | default (dict "emptyDir" dict)) | toJson }}
  {{- with .model.volume }}
  - {{ merge (dict "name" "model") . | toJson }}
  {{- end }}
  {{- with .kvCache.volume }}
  - {{ merge (dict "name" "kv-cache") . | toJson }}
  {{- end }}
{{- end }}

{{/* Takes the same dict as the pod. */}}
{{- define "lastword.env" -}}
{{- $values := .root.Values -}}
{{- $isServer := eq .component "server" -}}
- {name: LASTWORD_HOST, value: "::"}
- {name: LASTWORD_LOG_FORMAT, value: json}
- {name: LASTWORD_GRACE_PERIOD, value: {{ int .grace }}s}
- {name: LASTWORD_WITHDRAW_DELAY, value: {{ int $values.withdrawDelaySeconds }}s}
- {{ include "lastword.internalVariable" (list .root "LASTWORD_GATEWAY_TOKEN" "gateway-token") }}
{{- if $values.secrets.apiKeys.name }}
- {name: LASTWORD_API_KEY_FILE, value: /api-keys/keys}
{{- end }}
{{- $secrets := dict "LASTWORD_API_KEY" $values.secrets.apiKey "LASTWORD_ADMIN_TOKEN" $values.secrets.adminToken }}
{{- if $isServer }}{{ $_ := set $secrets "HF_TOKEN" $values.secrets.hfToken }}{{ end }}
{{- range $name, $secret := $secrets }}
{{- if $secret.name }}
- {name: {{ $name }}, valueFrom: {secretKeyRef: {{ toJson $secret }}}}
{{- end }}
{{- end }}
{{- if eq .component (include "lastword.frontComponent" .root) }}{{ include "lastword.storeEnv" .root }}{{ end }}
{{- /* As variables, which an older image passes over. */}}
{{- if $isServer }}
{{- with $values.model.version | toString | ne "" | and (not (kindIs "invalid" $values.model.version)) }}
- {name: LASTWORD_MODEL_LABEL, value: {{ include "lastword.word" $values.model.version | quote }}}
{{- end }}
{{- else if $values.gateway.continueOnNewWeights }}
- {name: LASTWORD_CONTINUE_ON_NEW_WEIGHTS, value: "true"}
{{- end }}
{{- /* A gateway tries only pods that are not ours. */}}
{{- with and (or $isServer $values.gateway.service) ($values.trial).prompts }}
{{- $lines := list }}
{{- range . }}
{{- $lines = printf "%s => %s" (include "lastword.word" .prompt) (include "lastword.word" .expect) | trim | replace "\n" " " | append $lines }}
{{- end }}
- {name: LASTWORD_TRIAL_PROMPT, value: {{ join "\n" $lines | quote }}}
{{- end }}
{{- $ownNames := list }}
{{- range $values.extraEnv }}{{ $ownNames = append $ownNames .name }}{{ end }}
{{- if and $isServer (not .engine) (eq $values.mode "gpu") (not (has "LD_LIBRARY_PATH" $ownNames)) }}
# Where GKE mounts the driver.
- {name: LD_LIBRARY_PATH, value: "/usr/local/nvidia/lib:/usr/local/nvidia/lib64"}
{{- end }}
{{- with $values.otlp.endpoint }}
- {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ quote . }}}
- {name: OTEL_EXPORTER_OTLP_PROTOCOL, value: {{ $values.otlp.protocol }}}
{{- end }}
{{- if .engine }}{{ include "lastword.engineEnv" . | nindent 0 }}{{ end }}
{{- range concat $values.extraEnv ((.engine).env | default list) }}
- {{ include "lastword.variable" . }}
{{- end }}
{{- end }}

{{/* Takes (list ROOT COMPONENT NAME). */}}
{{- define "lastword.serviceAndBudget" -}}
{{- $values := (first .).Values -}}
{{- $isFront := eq (last .) (include "lastword.front" (first .)) -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ last . }}
  labels: {{- include "lastword.labels" (initial .) | nindent 4 }}
  {{- with and $isFront $values.service.annotations }}
  annotations: {{- include "lastword.textValues" . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $isFront | ternary $values.service.type "ClusterIP" }}
  selector: {{- include "lastword.selector" (initial .) | nindent 4 }}
  ports:
    - {name: http, port: {{ int $values.service.port }}, targetPort: http}
    {{- with and (eq (index . 1) "server") $values.engine.grpcPort }}
    - {name: grpc, port: {{ int . }}, targetPort: grpc, appProtocol: kubernetes.io/h2c}
    {{- end }}
{{- if $values.podDisruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ last . }}
  labels: {{- include "lastword.labels" (initial .) | nindent 4 }}
spec:
  maxUnavailable: {{ include "lastword.word" $values.podDisruptionBudget.maxUnavailable }}
  # Otherwise a pod that was drained by hand, or that cannot start, blocks its node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "lastword.selector" (initial .) | nindent 6 }}
{{- end }}
{{- end }}
