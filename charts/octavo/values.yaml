model:
  # A Hub id. With one of the volumes below it is only the model's name in the API.
  name: ""
  # The Hub branch, tag or commit. Give a commit, so that pods that start later load the same files.
  revision: ""
  # A folder that holds the model: on a claim that gateways and workers can all mount, or on every node.
  persistentVolumeClaim: ""
  hostPath: ""
  subPath: ""

lora:
  # Adapters by the name that requests give as `model`. Each is a Hub id, or a path that begins with /adapters/.
  modules: {}
  # A claim that gateways and workers mount at /adapters.
  persistentVolumeClaim: ""

trainer:
  # Opens the routes that load adapters, replace weights, pause and sleep. It needs secrets.adminKey, or else
  # api.allowUnauthenticated.
  enabled: false
  # A claim that the trainer writes to, and that gateways and workers mount. Those routes may read only from it.
  persistentVolumeClaim: ""
  # Mount it where the trainer does, since a trainer sends its own paths.
  mountPath: /checkpoints
  # Gives the workers LoRA slots, for the adapters that it loads.
  lora: false

# cuda or cpu.
device: cuda
# The GPUs of one replica, on all of its nodes together.
tensorParallelSize: 1
# The worker pods of one replica. Each asks for tensorParallelSize / nodesPerReplica GPUs.
nodesPerReplica: 1
# A replica is one engine with its workers. Ignored under autoscaling.
replicas: 1

# Makes this upgrade a handover, which keeps half of the replicas old until the old gateways have gone. Helm sees by
# itself when the protocol changes. Set it for that one upgrade with a tool that cannot see the cluster, such as Argo CD.
forceHandover: false

autoscaling:
  # An HPA for the replicas. It needs a metrics adapter that serves octavo_requests_in_flight.
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  # Running and waiting requests for each replica.
  targetRequestsInFlight: 32
  behavior:
    scaleDown:
      # Keep it longer than a worker's start.
      stabilizationWindowSeconds: 900
  keda:
    # A ScaledObject with the same settings, instead of the HPA.
    enabled: false
    prometheusAddress: ""
    # The name of a TriggerAuthentication.
    authentication: ""
    # What it holds, as KEDA names it: bearer, basic or tls.
    authModes: ""

scaleToZero:
  # The last replica goes after a quiet time, and a request brings it back. With KEDA on, KEDA does both.
  enabled: false
  quietSeconds: 900

tls:
  api:
    # A TLS Secret. With it the gateways serve HTTPS, and their probes and metrics move to port 9090.
    secretName: ""
    # A Secret whose ca.crt has the authorities of client certificates. With it, every client needs one.
    clientCASecretName: ""
  link:
    # Between gateways and engines. Each is a safe upgrade from its neighbours, and so is enabled from disabled.
    #   disabled   offered (engines take TLS too)   enabled (gateways use it)   required (engines take nothing else)
    mode: enabled
    # With tls.crt, tls.key and ca.crt, for the name of the engines' Service. Default: derived from the link secret.
    secretName: ""

# Keys of existing Secrets in the release's namespace.
secrets:
  # Shared by the services. With no name it is generated once, which needs a Helm that talks to the cluster.
  link: {name: "", key: link-secret}
  # The bearer tokens that clients must send, separated by spaces. An API that is published needs these or tenants.
  apiKey: {name: "", key: api-key}
  # The JSON of --tenants: keys with names, and caps on requests in flight.
  tenants: {name: "", key: tenants}
  # The bearer tokens that the trainers' routes need, separated by spaces.
  adminKey: {name: "", key: admin-key}
  # Goes only to the pods that download from the Hub.
  hubToken: {name: "", key: token}

image:
  # Images are REGISTRY/octavo-SERVICE:TAG, as `make images` names them.
  registry: localhost
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

service:
  type: ClusterIP
  port: 8000
  annotations: {}

httpRoute:
  # Needs the Gateway API's definitions, and a Gateway.
  enabled: false
  # Such as [{name: web, namespace: gateways}].
  parentRefs: []
  # Default: all of the Gateway's.
  hostnames: []
  annotations: {}
  # This release's share of the traffic, beside those of others in its namespace: [{release: NAME, weight: 10}].
  # An entry may add `port`, if that release has another service.port.
  weight: 100
  otherReleases: []

ingress:
  enabled: false
  className: ""
  # Default: any host.
  host: ""
  # A TLS Secret for the host.
  tlsSecret: ""
  # Streams must not be buffered, and an unstreamed reply can take minutes. traefik does both by default.
  # These are for clusters that still run ingress-nginx, which is retired. Prefer httpRoute.
  annotations:
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-body-size: 32m
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "3600"

networkPolicy:
  enabled: true
  # The peers that may reach the gateways, and the other pods' metrics. Default: all.
  apiFrom: []
  metricsFrom: []

disruptionBudgets:
  enabled: true

podMonitor:
  # Needs the Prometheus operator.
  enabled: false
  interval: 15s
  labels: {}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

# api, engine, worker and scaler each take:
#   flags                    the command's flags, such as {max-model-len: 8k, enforce-eager: true}
#   image                    a whole image reference, instead of the one that `image` gives
#   startupTimeoutSeconds    how long a start may take before the container is restarted
#   securityContext          merged over the restricted one
#   env, resources, volumes, volumeMounts, nodeSelector, tolerations, affinity, topologySpreadConstraints,
#   priorityClassName, podAnnotations, podLabels    as in a pod
api:
  replicas: 2
  # An Ingress, an HTTPRoute, or a NodePort or LoadBalancer Service needs keys or client certificates, unless this is set.
  allowUnauthenticated: false
  autoscaling:
    # An HPA for the gateways. It needs metrics-server.
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    targetCPUUtilization: 70
    behavior: {}
  flags:
    # A gateway cannot hand its connections over, so this is the longest stream that outlives an upgrade.
    shutdown-timeout: 300
  # How long a gateway goes on taking requests once deleted, while the ingress learns of it.
  preStopSeconds: 5
  startupTimeoutSeconds: 300
  resources:
    requests: {cpu: "1", memory: 1Gi}

engine:
  flags: {}
  startupTimeoutSeconds: 120
  resources:
    requests: {cpu: "1", memory: 512Mi}

worker:
  flags: {}
  # Covers the download, loading the weights and compiling kernels.
  startupTimeoutSeconds: 3600
  resources:
    requests: {cpu: "2", memory: 8Gi}
  gpuResource: nvidia.com/gpu
  runtimeClassName: ""
  # The most that /dev/shm may hold. What it holds counts as the pod's memory.
  shmSize: 8Gi
  # Holds Hub downloads and compiled kernels. Give at most one of the first three. Default: gone with the pod.
  cache:
    # A claim of this size for each worker pod. It cannot be changed after the install.
    size: ""
    # One claim for all worker pods.
    persistentVolumeClaim: ""
    # A folder that user 10001 can write.
    hostPath: ""
    storageClassName: ""

scaler:
  flags: {}
  startupTimeoutSeconds: 120
  resources:
    requests: {cpu: 100m, memory: 128Mi}
