# The Grafana dashboard, three panels to a row.
# - SERIES stands for this release's label matchers.
# - FRONT_ONLY leaves out the servers behind a gateway, which would count each request a second time.
# - `needs` keeps a panel for a release that has all of these components.
- title: Requests lost since each pod started
  expr: max_over_time(lastword_requests_lost_total{SERIES}[15m]) > 0
  legend: "{{pod}}"
- title: Responses by status
  expr: sum by (status) (rate(lastword_http_responses_total{SERIES}[$__rate_interval]) FRONT_ONLY)
  legend: "{{status}}"
  unit: reqps
- title: Outcomes
  expr: sum by (outcome) (rate(lastword_requests_total{SERIES}[$__rate_interval]) FRONT_ONLY)
  legend: "{{outcome}}"
  unit: reqps
- title: Pods ready
  needs: [gateway]
  expr: lastword_gateway_pods_ready{SERIES} FRONT_ONLY
  legend: "{{pod}}"
- title: Requests waiting for a pod
  needs: [gateway]
  expr: lastword_gateway_requests_held{SERIES} FRONT_ONLY
  legend: "{{pod}}"
- title: Workers ready
  needs: [server]
  expr: lastword_workers_ready{SERIES}
  legend: "{{pod}}"
- title: Requests in flight
  expr: lastword_requests_in_flight{SERIES} FRONT_ONLY
  legend: "{{pod}}"
- title: Requests on each server
  needs: [gateway, server]
  expr: lastword_requests_in_flight{SERIES} and lastword_workers_ready{SERIES}
  legend: "{{pod}}"
- title: Refusals
  expr: sum by (reason) (rate(requests_refused_total{SERIES}[$__rate_interval]) FRONT_ONLY)
  legend: "{{reason}}"
  unit: reqps
- title: Moves
  expr: sum by (cause) (rate(lastword_moves_total{SERIES}[$__rate_interval]))
  legend: "{{cause}}"
  unit: reqps
- title: Pause at a move
  needs: [gateway]
  expr: histogram_quantile(0.99, sum by (le) (rate(lastword_move_pause_seconds_bucket{SERIES}[$__rate_interval])))
  legend: 99th percentile
  unit: s
- title: Share of the time to the deadline used
  expr: shutdown_elapsed_seconds{SERIES} / (shutdown_deadline_seconds{SERIES} > 0)
  legend: "{{pod}}"
  unit: percentunit
- title: Tokens a second
  needs: [server]
  expr: rate(vllm:generation_tokens_total{SERIES}[$__rate_interval])
  legend: "{{pod}}"
- title: Time to first token
  needs: [server]
  expr: histogram_quantile(0.99, sum by (le) (rate(vllm:time_to_first_token_seconds_bucket{SERIES}[$__rate_interval])))
  legend: 99th percentile
  unit: s
- title: KV cache in use
  needs: [server]
  expr: vllm:kv_cache_usage_perc{SERIES}
  legend: "{{pod}}"
  unit: percentunit
- title: Store up
  expr: lastword_store_up{SERIES}
  legend: "{{pod}}"
- title: Time of a write to the store
  expr: histogram_quantile(0.99, sum by (le) (rate(lastword_store_write_seconds_bucket{SERIES}[$__rate_interval])))
  legend: 99th percentile
  unit: s
- title: Responses taken over
  expr: rate(lastword_responses_taken_over_total{SERIES}[$__rate_interval])
  legend: "{{pod}}"
  unit: reqps
