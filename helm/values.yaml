# Replaces RELEASE-lastword as the name of every object.
fullnameOverride: ""

image:
  # The image that you built from the Dockerfile and pushed. With an engine, lastword is only copied out of it.
  repository: lastword
  # The chart's appVersion if empty.
  tag: ""
  # Always, IfNotPresent or Never, for every image but Valkey's.
  pullPolicy: IfNotPresent
# Secrets for a private registry, as [{name: NAME}].
imagePullSecrets: []

# Deployment, or StatefulSet for stable names behind a headless Service.
workload: Deployment
# The number of pods, unless autoscaling is on. With scaleToZero, the number while there are requests.
replicaCount: 2

# gpu, cpu, or sim for a stand-in model that needs no GPU and no download.
mode: gpu
# In gpu mode: the GPUs of each pod. Each gets a worker with a whole copy of the model, unless there is an engine.
gpusPerPod: 1
# In gpu mode: the resource that the device plugin offers.
gpuResource: nvidia.com/gpu
# In cpu and sim modes: the workers of each pod, or the engine's processes.
workersPerPod: 1
# In sim mode: the time that each token takes.
simStep: 20ms

engine:
  # Another engine's image, such as vllm/vllm-openai:v0.35.0, to run under `lastword wrap`. Empty for `lastword serve`.
  image: ""
  # Its whole command, such as [vllm, serve, Qwen/Qwen3-8B]. The image's entry point is not run. Any but vLLM and SGLang
  # must listen on "{port}". Quote that, JSON, and words such as "on" and "true", which YAML would not leave as text.
  command: []
  # In gpu mode: the GPUs that each process sees. It must divide gpusPerPod. If null, one process sees them all.
  gpusPerProcess: null
  # The engine's path that answers 200 once it is ready, or a list of them. `lastword wrap` chooses if empty.
  readyPath: ""
  # More of the engine's paths to open to clients.
  passRoutes: []
  # The port at which the servers' Service takes gRPC, such as Triton's 8001. The command then needs "{grpc_port}". These
  # calls never go through the gateway. If null, no gRPC is served.
  grpcPort: null
  # The size of /dev/shm, which tensor parallelism needs. What is used counts as memory. Empty for the runtime's 64 MiB.
  sharedMemory: 8Gi
  # As in a container's `env`. These win over the chart's variables and extraEnv, and the gateway does not get them.
  env: []
  # As in a pod's spec.
  volumes: []
  # As in a container's spec. One at /tmp, /dev/shm, /cache or /model replaces the chart's.
  volumeMounts: []

# With an engine, engine.command says what to load. lastword tells weights apart by itself, and also moves no answer between
# pods that differ in id, revision, volume, path or version.
model:
  # A Hugging Face id. With `volume`, only the name that it is served under.
  id: HuggingFaceTB/SmolLM2-360M-Instruct
  # The branch, tag or commit on the hub. A commit keeps every replica on the same weights.
  revision: main
  # Any text, which status shows. A change replaces the pods.
  version: ""
  # The name that requests give as `model`. The id if empty. An engine takes this in its command.
  servedName: ""
  # A volume source that holds the model, such as {persistentVolumeClaim: {claimName: models}}. Empty to download it.
  # It is mounted at /model.
  volume: {}
  # The model's folder in that volume.
  path: ""
  # A volume source for downloads. If empty, an emptyDir, so that each new pod downloads the model again.
  # It is mounted at /cache.
  cacheVolume: {}

# A pod turns ready only after a trial generation, so a broken release stops at its first pod.
trial:
  # Questions for it to answer too, as [{prompt: "What is the capital of France?", expect: Paris}].
  prompts: []
# Prefixes that pods save as they stop, so that new pods need not compute them again. Not with an engine.
kvCache:
  # A volume source that outlives a pod, such as {persistentVolumeClaim: {claimName: prefixes}}. Pods may share it. It is
  # mounted at /kv-cache. Whoever can read it can read the prompts. Empty saves nothing.
  volume: {}
  # The most that it holds, such as 4GiB. 1GiB if empty.
  size: ""

secrets:
  # The bearer token that API routes require.
  apiKey:
    # An existing Secret. Empty leaves the API open.
    name: ""
    # The key in it.
    key: api-key
  # More of them, with a line `NAME KEY` for each. The pods take up a change with no restart.
  apiKeys:
    # An existing Secret.
    name: ""
    # The key in it.
    key: keys
  # The bearer token that opens admin routes on the API port.
  adminToken:
    # An existing Secret. Empty leaves them to `kubectl exec` and `kubectl port-forward`.
    name: ""
    # The key in it.
    key: admin-token
  # The keys `store-password`, of letters and digits, and `gateway-token`, by which servers know their gateway.
  internal:
    # An existing Secret. If empty, the chart makes one, and keeps it through upgrades. With `helm template`, as in Argo CD,
    # it cannot see the last one, so give your own.
    name: ""
  # The Hugging Face token, for a gated or private model.
  hfToken:
    # An existing Secret.
    name: ""
    # The key in it.
    key: token

# Where the Responses API keeps prompts and answers. Only the pods that clients call get these.
store:
  # The URL of your own Redis, Valkey, Redis Cluster or Sentinels, such as redis://:PASSWORD@HOST:6379.
  url:
    # An existing Secret.
    name: ""
    # The key in it.
    key: url
  valkey:
    # With no URL, run a Valkey that only those pods can reach. If false, each has a store in its own memory, which no
    # other sees and which ends with it.
    enabled: true
    # Any image that has valkey-server. It is pulled if the node lacks it.
    image: docker.io/valkey/valkey:9.1
    # The oldest responses make room past this.
    maxMemory: 1gb
    # A volume source, such as {persistentVolumeClaim: {claimName: responses}}. If empty, an emptyDir, so that the
    # responses end with Valkey's pod. No rollout of lastword replaces that pod.
    volume: {}
    # The container's requests and limits. If empty, it requests 100m of CPU and 256Mi of memory, and has no limit.
    resources: {}
    # As in a pod's spec.
    nodeSelector: {}
    # As in a pod's spec.
    tolerations: []
    # As in a pod's spec.
    affinity: {}
  # How long a response is kept after its last activity, such as 1h. 24h if empty.
  retention: ""
  # With neither: the most that a pod's own store holds, such as 1GiB. 256MiB if empty. Add it to any memory limit.
  size: ""
  # The most that one response may take in the store, such as 4MiB. 16MiB if empty.
  maxResponse: ""

# The most sequences on one worker. An engine takes this in its command.
maxNumSeqs: 256
# The most requests of one key's name that wait in one pod. More get 429.
maxQueue: 1024
# More words for `lastword serve` or `lastword wrap`. They come last, so they win.
extraArgs: []
# More environment variables, as in a container's `env`. An LD_LIBRARY_PATH here replaces gpu mode's own.
extraEnv: []
# More volumes for the server's pods, as in a pod's spec.
extraVolumes: []
# As in a container's spec. One at a path that the chart mounts replaces the chart's.
extraVolumeMounts: []
# They run before the server, to fetch weights, say. One with no securityContext gets the one below.
initContainers: []

# The server's pods' account, such as for a cloud's workload identity. The gateway has its own.
serviceAccount:
  # Make one.
  create: false
  # If empty, the release's NAME with `create`, and else the namespace's default account.
  name: ""
  # Only with `create`.
  annotations: {}
  # Mount its token for Kubernetes' API, which the server does not call.
  automountToken: false

# The pod's terminationGracePeriodSeconds and the server's --grace-period. It is a limit, and no wait: a pod exits as soon as
# its answers have ended or moved.
gracePeriodSeconds: 600
# How long a pod goes on serving new requests after it has turned unready, while load balancers catch up.
withdrawDelaySeconds: 10
# Your longest answer, with its time in the queue. It only checks the grace, and limits no request.
maxGenerationSeconds: 45
# Accept a grace that is too short for the two above, the server's or the gateway's.
allowShortGrace: false
# The same, for the server's alone. Behind a gateway its answers move, but not to new weights.
allowShortServerGrace: false
preStop:
  # Begin the shutdown from a preStop hook. Without it, SIGTERM begins the same one.
  enabled: true
# The longest that a pod may take to download and load its model.
startupSeconds: 1800

rollout:
  # Extra pods during a rollout. If null, 0 in gpu mode, so that it needs no spare GPU, and else 1.
  maxSurge: null
  # Pods that may be missing during a rollout. If null, 1 when maxSurge is 0, and else 0.
  maxUnavailable: null
podDisruptionBudget:
  # Limit evictions.
  enabled: true
  # Pods that evictions may take at once.
  maxUnavailable: 1
# Prefer to put replicas on different nodes.
spreadOverNodes: true

gateway:
  # Put `lastword gateway` in front of the pods, behind the Service NAME-gateway. Only its callers' streams move.
  enabled: false
  # An existing Service, as NAME or NAMESPACE/NAME. The chart then installs only the gateway, in front of its pods.
  # Add :PORT, a port's name or number, to choose among several.
  service: ""
  # Replicas share nothing but the store.
  replicaCount: 2
  autoscaling:
    # Make a HorizontalPodAutoscaler, which replaces replicaCount. It needs metrics-server.
    enabled: false
    # The fewest pods.
    minReplicas: 2
    # The most pods.
    maxReplicas: 8
    # The use of CPU that it aims for, as a percentage of the request.
    targetCPUUtilization: 80
  # Only responses in a shared store can move to another gateway, so this must outlast your longest answer.
  gracePeriodSeconds: 600
  image:
    # The Dockerfile's small `gateway` target. The server's image if empty.
    repository: ""
    # The server's tag if empty.
    tag: ""
  # Let a begun answer whose weights are gone for good go on with their successor, if that has the same tokenizer.
  continueOnNewWeights: false
  # More words for `lastword gateway`.
  extraArgs: []
  # The container's requests and limits. If empty, it requests 250m of CPU and 128Mi of memory, and has no limit.
  resources: {}
  # The account that may read the Service and watch its EndpointSlices.
  serviceAccount:
    # If false, `name` must be an existing account. The chart still binds its Role to it.
    create: true
    # NAME-gateway if empty.
    name: ""
    # Only with `create`.
    annotations: {}
  # As for the server's pods.
  extraVolumes: []
  # As for the server's pods.
  extraVolumeMounts: []
  # As for the server's pods.
  initContainers: []
  # As in a pod's spec.
  priorityClassName: ""
  # As in a pod's spec.
  nodeSelector: {}
  # As in a pod's spec.
  tolerations: []
  # As in a pod's spec.
  affinity: {}

service:
  # ClusterIP, NodePort or LoadBalancer. With a gateway, this and the annotations are for its Service.
  type: ClusterIP
  # The port that clients call.
  port: 8000
  # For a cloud's load balancer, say.
  annotations: {}

ingress:
  # Make an Ingress, with ingress-nginx's annotations for streaming.
  enabled: false
  # The cluster's default class if empty.
  className: ""
  # Every host if empty.
  host: ""
  # A Secret with the host's certificate. Empty for plain HTTP.
  tlsSecret: ""
  # These add to the chart's own, and win over them.
  annotations: {}
  # Route every path with one rule. /metrics, which needs no key, is then public.
  exposeMetrics: false

httpRoute:
  # Make an HTTPRoute for the Gateway API.
  enabled: false
  # The Gateways that it attaches to, such as [{name: public, namespace: gateways}].
  parentRefs: []
  # The listeners' own if empty.
  hostnames: []
  # The longest that a request may take, with its whole stream. 0s is no limit. Empty leaves the controller's default.
  timeout: 0s
  # Added to it.
  annotations: {}

networkPolicy:
  # Make NetworkPolicies that limit who may call the pods. Behind a gateway, the servers' HTTP then has no other client.
  enabled: false
  # Who may call the API, as in a rule's `from`. Include your ingress controller. Anyone if empty.
  clients: []
  # Who else may call every pod, as in a rule's `from`. If empty, the Prometheus Operator's pods in any namespace.
  scrapers: []

# istio or linkerd adds that mesh's sidecar, and keeps it up until the last answer has left. Otherwise none.
mesh: none

autoscaling:
  # Make a HorizontalPodAutoscaler. It needs an adapter, such as prometheus-adapter, that offers the metric.
  enabled: false
  # The fewest pods.
  minReplicas: 2
  # The most pods.
  maxReplicas: 8
  # A metric of each pod. With scaleToZero, KEDA reads it from Prometheus, and no adapter is needed.
  metric: vllm:num_requests_waiting
  # The average that it aims for.
  target: 4

scaleToZero:
  # Make a KEDA ScaledObject that stops every server while there are no requests. It needs gateway.enabled.
  enabled: false
  # How long the servers stay after the last request. It must span several scrapes.
  idleSeconds: 900
  # The gateway's --hold-timeout, which a cold start must fit. If null, startupSeconds plus 300 for a node and the image.
  holdSeconds: null
  prometheus:
    # The one that scrapes this release, such as http://prometheus-operated.monitoring:9090.
    url: ""
    # More of the metadata of KEDA's Prometheus scaler, such as {authModes: bearer}.
    metadata: {}
    # As in a trigger, such as {name: prometheus}.
    authenticationRef: {}

otlp:
  # A collector for traces and final metrics, such as http://collector:4318. Empty for none.
  endpoint: ""
  # http/protobuf or grpc.
  protocol: http/protobuf

podMonitor:
  # Make a PodMonitor for the Prometheus Operator.
  enabled: false
  # A pod that has dropped requests waits only a few seconds for a scrape.
  interval: 2s
  # With `mesh: istio`: scrape the sidecar's merged metrics. Under STRICT mTLS, Prometheus cannot call the API port.
  throughSidecar: false
  # Labels that your Prometheus selects it by.
  labels: {}
alerts:
  # Make a PrometheusRule with the alerts for losses, outages, shutdowns and the store.
  enabled: false
  # Label matchers for this release's series, which scaleToZero uses too. The PodMonitor's job if empty.
  selector: ""
  # Labels that your Prometheus selects it by.
  labels: {}
dashboard:
  # Make a ConfigMap that Grafana's sidecar loads.
  enabled: false

# The container's requests and limits. The GPUs are added to them.
resources: {}
# For example nvidia, where that is not the default runtime.
runtimeClassName: ""
# As in a pod's spec.
priorityClassName: ""
# As in a pod's spec.
nodeSelector: {}
# As in a pod's spec.
tolerations: []
# As in a pod's spec.
affinity: {}
# Added to each pod.
podLabels: {}
# Added to each pod.
podAnnotations: {}
# The pod's securityContext. The user is the image's.
podSecurityContext: {runAsNonRoot: true, runAsUser: 65532, runAsGroup: 65532, fsGroup: 65532, seccompProfile: {type: RuntimeDefault}}
# The container's securityContext.
securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
