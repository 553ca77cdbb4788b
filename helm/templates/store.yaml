{{- if include "lastword.hasValkey" . -}}
{{- $valkey := .Values.store.valkey -}}
{{- $name := printf "%s-store" (include "lastword.name" .) -}}
{{- $self := list . "store" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "lastword.labels" $self | nindent 4 }}
spec:
  replicas: 1
  # Two at once would each have half of the responses.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "lastword.selector" $self | nindent 6 }}
  template:
    metadata:
      {{- /* No version and no podAnnotations: a change here replaces the pod, and by default its responses go with it. */}}
      labels:
        {{- include "lastword.selector" $self | nindent 8 }}
        {{- if eq .Values.mesh "istio" }}
        sidecar.istio.io/inject: "true"
        {{- end }}
      {{- if eq .Values.mesh "linkerd" }}
      annotations: {linkerd.io/inject: enabled}
      {{- end }}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- range $field, $value := merge (pick $valkey "tolerations" "affinity") (pick .Values "imagePullSecrets") }}
      {{- with $value }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      {{- with $valkey.nodeSelector }}
      nodeSelector: {{- include "lastword.textValues" . | nindent 8 }}
      {{- end }}
      containers:
        - name: valkey
          image: {{ quote $valkey.image }}
          imagePullPolicy: IfNotPresent
          command: [valkey-server]
          args: [--requirepass, $(VALKEY_PASSWORD), --dir, /data, --appendonly, "yes", --save, "",
            --maxmemory, {{ quote $valkey.maxMemory }}, --maxmemory-policy, volatile-ttl]
          env:
            - {{ include "lastword.internalVariable" (list . "VALKEY_PASSWORD" "store-password") }}
          ports:
            - {name: tcp-valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: tcp-valkey}
            periodSeconds: 1
          resources: {{ $valkey.resources | default (dict "requests" (dict "cpu" "100m" "memory" "256Mi")) | toJson }}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - {{ merge (dict "name" "data") ($valkey.volume | default (dict "emptyDir" dict)) | toJson }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "lastword.labels" $self | nindent 4 }}
spec:
  selector: {{- include "lastword.selector" $self | nindent 4 }}
  ports:
    - {name: tcp-valkey, port: 6379, targetPort: tcp-valkey}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "lastword.labels" $self | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "lastword.selector" $self | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{protocol: TCP, port: 6379}]
      from:
        - podSelector:
            matchLabels: {{- include "lastword.selector" (list . (include "lastword.frontComponent" .)) | nindent 14 }}
{{- end }}
