{{/* The arguments of `lastword wrap`, as a JSON list. */}}
{{- define "lastword.wrapArgs" -}}
{{- $engine := .Values.engine -}}
{{- if not $engine.command -}}
  {{- fail "engine.image needs engine.command, such as [vllm, serve, Qwen/Qwen3-8B]. The image's own entry point is not run." -}}
{{- end -}}
{{- $args := list "wrap"
  (printf "--devices=%s" (include "lastword.engineDevices" .Values))
  (printf "--model-version=%s" (include "lastword.modelVersion" .Values.model))
  (printf "--max-queue=%d" (int .Values.maxQueue))
  (printf "--start-timeout=%ds" (int .Values.startupSeconds)) -}}
{{- range kindIs "slice" $engine.readyPath | ternary $engine.readyPath (list $engine.readyPath | compact) -}}
  {{- $args = printf "--ready-path=%s" . | append $args -}}
{{- end -}}
{{- range $engine.passRoutes }}{{ $args = printf "--pass-route=%s" . | append $args }}{{ end -}}
{{- with $engine.grpcPort -}}
  {{- if not (join " " $engine.command | contains "{grpc_port}") -}}
    {{- fail "engine.grpcPort needs \"{grpc_port}\" in engine.command, where the engine takes its own gRPC port." -}}
  {{- else if eq (int .) (int $.Values.service.port) -}}
    {{- fail (printf "engine.grpcPort and service.port are both %d. gRPC needs a port of its own." (int .)) -}}
  {{- end -}}
  {{- $args = include "lastword.grpcPort" $ | printf "--grpc-port=%s" | append $args -}}
{{- end -}}
{{- range concat .Values.extraArgs (list "--") $engine.command }}{{ $args = include "lastword.word" . | append $args }}{{ end -}}
{{- toJson $args -}}
{{- end }}

{{/* The pod's port for gRPC. It is not the Service's, because Triton's clients call 8001, which is the admin port here. */}}
{{- define "lastword.grpcPort" -}}
9000
{{- end }}

{{- define "lastword.engineDevices" -}}
{{- $processes := list -}}
{{- if eq .mode "gpu" -}}
  {{- $each := .engine.gpusPerProcess | default .gpusPerPod | int -}}
  {{- if mod .gpusPerPod $each -}}
    {{- fail (printf "engine.gpusPerProcess is %d, which does not divide gpusPerPod, which is %d." $each (int .gpusPerPod)) -}}
  {{- end -}}
  {{- $gpus := list -}}
  {{- range until (int .gpusPerPod) }}{{ $gpus = printf "cuda:%d" . | append $gpus }}{{ end -}}
  {{- range chunk $each $gpus }}{{ $processes = join "+" . | append $processes }}{{ end -}}
{{- else -}}
  {{- range until (int .workersPerPod) }}{{ $processes = append $processes "cpu" }}{{ end -}}
{{- end -}}
{{- join "," $processes -}}
{{- end }}

{{/*
Pods of two chart releases meet during an upgrade, so a change to this recipe stops their answers from moving. The
image and the command are left out so that answers do move when only those change.
*/}}
{{- define "lastword.modelVersion" -}}
{{- $version := kindIs "invalid" .version | ternary "" .version | include "lastword.word" -}}
{{- list .id .revision .path .volume $version | toJson | sha256sum | trunc 16 -}}
{{- end }}

{{/*
What a stock image needs when it is not root and cannot write to its own files. The caches of vLLM, Triton, FlashInfer
and CUDA all follow HOME. torch asks for the user's name, and fails if it must look up a uid that /etc/passwd lacks.
*/}}
{{- define "lastword.engineEnv" -}}
- {name: HOME, value: /cache}
- {name: HF_HOME, value: /cache/huggingface}
- {name: USER, value: lastword}
- {name: LOGNAME, value: lastword}
{{- end }}

{{/* The names have a prefix so that engine.volumes can keep those of the manifest that they came from. */}}
{{- define "lastword.engineStorage" -}}
{{- $model := .Values.model -}}
mounts:
  - {name: lastword-program, mountPath: /lastword, readOnly: true}
  - {name: lastword-cache, mountPath: /cache}
  - {name: lastword-tmp, mountPath: /tmp}
  {{- if .Values.engine.sharedMemory }}
  - {name: lastword-shm, mountPath: /dev/shm}
  {{- end }}
  {{- if $model.volume }}
  - {name: lastword-model, mountPath: /model, readOnly: true}
  {{- end }}
  {{- range .Values.engine.volumeMounts }}
  - {{ toJson . }}
  {{- end }}
volumes:
  - {name: lastword-program, emptyDir: {}}
  - {{ merge (dict "name" "lastword-cache") ($model.cacheVolume | default (dict "emptyDir" dict)) | toJson }}
  - {name: lastword-tmp, emptyDir: {}}
  {{- with .Values.engine.sharedMemory }}
  - {name: lastword-shm, emptyDir: {medium: Memory, sizeLimit: {{ quote . }}}}
  {{- end }}
  {{- with $model.volume }}
  - {{ merge (dict "name" "lastword-model") . | toJson }}
  {{- end }}
  {{- range .Values.engine.volumes }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{/*
The init container's resources. Without the engine's CPU and memory, a quota would refuse the pod, or the pod would lose
its Guaranteed class. They cost nothing, because the two containers never run together.
*/}}
{{- define "lastword.copyResources" -}}
{{- $resources := dict -}}
{{- range $kind, $amounts := pick .Values.resources "requests" "limits" -}}
  {{- $_ := pick ($amounts | default dict) "cpu" "memory" | set $resources $kind -}}
{{- end -}}
{{- toJson $resources -}}
{{- end }}
