# The repository, such as s3://bucket/models.
models: ""
# Models that a pod has before it is ready.
preload: []
# A gateway stays unready until they serve or, if there are none, until the source answers.
requirePreload: true
# Other keys of the sidecar's config file, such as name_depth, ready_file or model.
settings: {}

# null leaves it to an autoscaler; a fleet then needs maxReplicas.
replicas: 1

cache:
  # The volume's sizeLimit. Kubernetes evicts a pod that goes past it.
  size: 20Gi
  # A share of that, or a smaller size.
  budget: 90%

serviceAccount:
  # One that exists. Without it the chart makes one, with these annotations.
  name: ""
  annotations: {}

sidecar:
  image: modelshelf:0.1.0
  # A Secret whose keys become its variables, such as AWS_ACCESS_KEY_ID.
  secret: ""
  # Such as AWS_REGION or AWS_ENDPOINT_URL.
  env: {}
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 1Gi}

# The gateway, or an image of your own that makes a Predictor().
predictor:
  image: modelshelf-gateway:0.1.0
  command: []
  args: []
  # Such as MODELSHELF_TRUST_CODE or MODELSHELF_MAX_BATCH_SIZE.
  env: {}
  port: 8080
  # For Open Inference over gRPC. 0 turns it off.
  grpcPort: 8081
  readinessPath: /v2/health/ready
  # A Secret with the key `token`, which callers must send. Without it the chart makes one.
  tokenSecret: ""
  # Half of the memory limit is the default budget for loaded models.
  resources:
    requests: {cpu: "1", memory: 4Gi}
    limits: {memory: 4Gi}

# A model server's container: see deploy/examples. The chart adds its name, mounts and user.
server: {}

# nginx in front of the replicas, which sends each model to one of them.
fleet:
  enabled: false
  # Names for up to this many are looked up, so that an autoscaler can add some.
  maxReplicas: 0
  # With this many requests under way on a model's replica, more go to the model's next one.
  spillAt: 32
  proxies: 2
  image: nginxinc/nginx-unprivileged:1.28-alpine
  resolver: kube-dns.kube-system.svc.cluster.local
  clusterDomain: cluster.local
  resources:
    requests: {cpu: 250m, memory: 64Mi}
    limits: {memory: 256Mi}

monitoring:
  # For the Prometheus Operator.
  podMonitor: false
  # It scrapes the gateway too, with the token. Turn that off for a predictor of your own.
  gateway: true
  # These two cover all releases, so turn them on in one: a PrometheusRule with the alerts,
  rules: false
  # and a ConfigMap with the Grafana dashboard, labelled grafana_dashboard.
  dashboard: false
  # For all three, such as `release: prometheus`.
  labels: {}

podAnnotations: {}
podLabels: {}
# Other fields of the pod, such as nodeSelector, tolerations or imagePullSecrets.
pod: {}
