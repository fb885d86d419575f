# Build it from the Dockerfile and push it to your registry.
image: fairslice:0.1.0
imagePullSecrets: []

# Only watch and keep accounts. The service account then gets no right to change anything.
shadow: false

admission:
  # What becomes of GPU pods that go round fairslice: "off", warn or enforce.
  mode: "off"
  exemptNamespaces: [kube-system, gpu-operator]

# The lab file. It seeds an empty database; later changes go through `fairslice budgets apply`.
lab: {}

# The engine's settings. See docs/admins/kubernetes.md.
cluster:
  scheduler_name: fairslice
  # The chart makes this one. Those under `namespaces` must exist.
  namespace: fairslice-jobs
  namespaces: {}
  resources: [nvidia.com/gpu, nvidia.com/mig-*]
  # The proxies of services. The chart makes their namespace.
  proxies:
    namespace: fairslice-services
    image: haproxy:3.0

# A second kube-scheduler. It binds pods with volumes, claims or rules about other pods, once
# fairslice has chosen their nodes. Without it the cluster's own does that, at its own rate and with
# its own preemption by PriorityClass.
binder:
  enabled: true
  # By default the official kube-scheduler image of the cluster's version.
  image: ""
  resources:
    requests: {cpu: 100m, memory: 256Mi}

# A secret whose key `channels.yaml` is the file for `fairslice serve --notification-channels`.
notificationChannelsSecret: ""

# The address at which people reach the server through an Ingress or another proxy. It may have a
# path, as in https://lab.example.org/fairslice, which the proxy may strip or keep.
publicUrl: ""

# Of the server, and of the binder.
replicas: 2
# More flags for `fairslice serve`, and more variables.
extraArgs: []
extraEnv: []
resources:
  requests: {cpu: 500m, memory: 512Mi}
nodeSelector: {}
tolerations: []
priorityClassName: ""

service:
  type: ClusterIP
  port: 8642
  # A kubernetes.io/tls secret. Without one the server speaks plain HTTP: put TLS in front of it.
  tlsSecret: ""

# For jobs' logs and the first admin's token. With ReadWriteOnce both replicas must be on one
# node; ReadWriteMany spreads them.
data:
  accessMode: ReadWriteOnce
  size: 50Gi
  storageClass: ""

postgres:
  # A secret whose key `url` is postgresql://... With one, the chart runs no database.
  externalSecret: ""
  image: postgres:17
  size: 20Gi
  storageClass: ""
  resources:
    requests: {cpu: 250m, memory: 512Mi}
