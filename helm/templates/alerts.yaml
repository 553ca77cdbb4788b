{{- if .Values.alerts.enabled -}}
{{- $series := printf "{%s}" (include "lastword.series" .) -}}
{{- $recent := printf "%s[15m]" $series -}}
{{- $hasGateway := ne (include "lastword.front" .) (include "lastword.name" .) -}}
{{- /* `wrap` has the gateway's metrics too, for its engines. Only a server has workers. */ -}}
{{- $notServers := empty .Values.gateway.service | ternary (printf " unless lastword_workers_ready%s" $series) "" -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "lastword.name" . }}
  labels:
    {{- include "lastword.labels" (list . (include "lastword.mainComponent" .)) | nindent 4 }}
    {{- with .Values.alerts.labels }}{{ include "lastword.textValues" . | nindent 4 }}{{ end }}
spec:
  groups:
    - name: lastword
      rules:
        # Each part looks back over a window, so the alert outlasts its pod. In order, they find:
        # - a count that rose, which ends the alert again in a process that lives on;
        # - a young process with any loss, since `increase` misses what came before the first scrape. The step is
        #   shorter than a scrape interval, so that a process which was scraped only once is seen.
        - alert: LastwordRequestsDropped
          expr: |
            increase(lastword_requests_lost_total{{ $recent }}) > 0
            or (
              max_over_time(lastword_requests_lost_total{{ $recent }})
              and time() - max_over_time(
                (lastword_start_time_seconds{{ $series }} and lastword_requests_lost_total{{ $series }} > 0)[15m:1s]
              ) < 15 * 60
            )
          labels: {severity: critical}
          annotations:
            summary: {{`"{{ $labels.pod }} lost requests in the last 15 minutes. Its log has a line with lost=true for each"`}}
        {{- if $hasGateway }}
        - alert: LastwordGatewayHasNoPod
          {{- if .Values.scaleToZero.enabled }}
          # No pod is normal until a request waits. The window bridges the gap between a client's tries.
          expr: |
            lastword_gateway_pods_ready{{ $series }} == 0
              and max_over_time(lastword_gateway_requests_held{{ $series }}[1m]) > 0{{ $notServers }}
          for: {{ int .Values.startupSeconds }}s
          {{- else }}
          expr: |
            lastword_gateway_pods_ready{{ $series }} == 0{{ $notServers }}
          for: 1m
          {{- end }}
          labels: {severity: critical}
          annotations:
            summary: {{`"{{ $labels.pod }} has no ready pod to send requests to"`}}
        {{- end }}
        # A pod that has gone has no series, so no other rule would tell.
        - alert: LastwordDown
          expr: |
            {{- if $hasGateway }}
            absent(lastword_draining{{ $series }} == 0{{ $notServers }})
            {{- else }}
            absent(lastword_draining{{ $series }} == 0 and lastword_workers_ready{{ $series }} > 0)
            {{- end }}
          for: 1m
          # `absent` gives no labels here, and Alertmanager would take two releases' alerts for one.
          labels: {severity: critical, namespace: {{ quote .Release.Namespace }}, service: {{ include "lastword.front" . | quote }}}
          annotations:
            summary: {{ printf "Prometheus sees no pod of the Service %s/%s that can take requests" .Release.Namespace (include "lastword.front" .) | quote }}
        # A shutdown's series rise only in a process's last seconds. So these two rules look back over a window, and
        # go on firing after the pod has gone and its series are stale.
        - alert: LastwordShutdownNearDeadline
          expr: |
            max_over_time(shutdown_elapsed_seconds{{ $recent }})
              / (max_over_time(shutdown_deadline_seconds{{ $recent }}) > 0) >= 0.8
          labels: {severity: warning}
          annotations:
            summary: {{`"{{ $labels.pod }} used {{ $value | humanizePercentage }} of the time to its shutdown deadline"`}}
        - alert: LastwordDrainTimedOut
          expr: |
            max_over_time(drain_timeout_total{{ $recent }}) > 0
          labels: {severity: warning}
          annotations:
            summary: {{`"{{ $labels.pod }} met its shutdown deadline with requests left"`}}
        # The pod serves as before, and nothing else would tell until a rollout had lost answers.
        - alert: LastwordEngineClosedAWay
          expr: |
            lastword_pods_with_closed_ways{{ $series }} > 0
          for: 1m
          labels: {severity: warning}
          annotations:
            summary: {{`"{{ $labels.pod }} has {{ $value }} engines that failed a trial of continuing answers"`}}
        # Others serve in its place, or it is restarted, so nothing else would tell.
        - alert: LastwordPodUnfit
          expr: |
            max_over_time(lastword_unfit{{ $series }}[5m]) > 0 or increase(lastword_trials_failed_total{{ $series }}[5m]) > 0
          labels: {severity: warning}
          annotations:
            summary: {{`"{{ $labels.pod }} has found a pod or a GPU unfit to serve. lastword status has the cause"`}}
        # The pod stays ready without its store, so nothing else would tell. The wait lets a Redis restart or fail over.
        - alert: LastwordStoreDown
          expr: |
            lastword_store_up{{ $series }} == 0
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: {{`"{{ $labels.pod }} cannot use its store, so requests that need it get 503"`}}
{{- end }}
