{{- if and (eq .Values.mesh "istio") .Values.gateway.enabled (not .Values.gateway.service) -}}
# The gateway calls pods by address. Istio's sidecar uses mTLS for such a call only if a headless Service lists that
# address and port as TCP: on an HTTP port it routes by the Host header, and an address there matches no Service.
apiVersion: v1
kind: Service
metadata:
  # A pod's own sidecar takes the protocol of the oldest Service, and then of the first by name. That should be the HTTP
  # one, so this name and this file's both sort after it.
  name: {{ include "lastword.name" . }}-pods
  labels: {{- include "lastword.labels" (list . "server") | nindent 4 }}
spec:
  clusterIP: None
  # The gateway also calls pods that are starting or draining, and has streams on them.
  publishNotReadyAddresses: true
  selector: {{- include "lastword.selector" (list . "server") | nindent 4 }}
  ports:
    - {name: tcp, appProtocol: tcp, port: 8000, targetPort: http}
{{- end }}
