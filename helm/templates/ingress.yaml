{{- if .Values.ingress.enabled -}}
{{- $streaming := dict
  "nginx.ingress.kubernetes.io/proxy-buffering" "off"
  "nginx.ingress.kubernetes.io/proxy-read-timeout" "3600"
  "nginx.ingress.kubernetes.io/proxy-body-size" "16m" -}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "lastword.name" . }}
  labels: {{- include "lastword.labels" (list . (include "lastword.mainComponent" .)) | nindent 4 }}
  annotations: {{- merge dict .Values.ingress.annotations $streaming | toYaml | nindent 4 }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .Values.ingress.tlsSecret }}
  tls:
    - {secretName: {{ quote . }}, hosts: {{ list $.Values.ingress.host | compact | toJson }}}
  {{- end }}
  rules:
    - host: {{ quote .Values.ingress.host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ include "lastword.front" . }}, port: {name: http}}
{{- end }}
