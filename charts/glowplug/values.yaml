# One image runs the operator, and the agent in every model's pod. `make release` sets this to the one that it pushes.
image:
  repository: localhost/glowplug
  # The chart's appVersion if empty.
  tag: ""
  # sha256:..., which wins over the tag.
  digest: ""
  # For the operator's pod.
  pullPolicy: IfNotPresent

# For the operator's pod.
imagePullSecrets: []

# For the agent in every model's pod, whether the operator or the webhook adds it.
agent:
  # `requests` and `limits`, over the built-in ones.
  resources: {}
  # Such as [{name: registry}]. Each Secret must exist in the pod's own namespace.
  imagePullSecrets: []

# Adds the agent to pods that have the label glowplug.dev/inject: "true".
webhook:
  enabled: false
  # While no replica answers, Ignore starts such a pod without the agent, and Fail refuses it.
  failurePolicy: Ignore
  timeoutSeconds: 10
  # A label selector that narrows the namespaces, within watchNamespaces.
  namespaceSelector: {}
  resources:
    requests: {cpu: 50m, memory: 96Mi}
    limits: {memory: 256Mi}
  # By default the chart makes a certificate for ten years, and finds it again at each upgrade with `lookup`.
  # That finds nothing under `helm template` or Argo CD, so use certManager or existingSecret there.
  certificate:
    # Change this text, and the chart makes a new CA and certificate. No pod restarts, and no call fails.
    rotation: ""
    certManager:
      enabled: false
      # Such as {kind: ClusterIssuer, name: internal}. If empty, the chart adds a self-signed CA.
      issuerRef: {}
    # A Secret with tls.crt and tls.key, in the release's namespace.
    existingSecret: ""
    # The CA of existingSecret, in PEM.
    caBundle: ""

crds:
  # The CRD is upgraded with the release, and kept when the release is removed.
  # One that this release does not own is left alone.
  install: true

# One is the leader, and the others stand by.
replicas: 2

# For the operator's pods.
podDisruptionBudget:
  enabled: false
  # A number or a percentage, above zero.
  maxUnavailable: 1

serviceAccount:
  # If false, the chart grants its roles to the existing account `name`.
  create: true
  # The Deployment's name if empty.
  name: ""
  annotations: {}

# Manage models only in these namespaces, with a Role in each and no ClusterRole. Empty means all.
watchNamespaces: []
# Adds LeaderWorkerSets to those Roles, for spec.nodes. Whoever installs the chart must hold that right.
grantLeaderWorkerSets: false

userRoles:
  # Adds VLLMDeployments to Kubernetes' view, edit and admin roles, unless watchNamespaces is set.
  enabled: true

# How often each Ready pod's agent is read.
scrapeIntervalSeconds: 10
logLevel: info
# text or json.
logFormat: text

# For the operator's pods: only scrapes and admissions come in, and they reach only the API server, DNS and the agents.
networkPolicy:
  enabled: false
  # The peers that may read /metrics, such as Prometheus's namespace. Empty means none.
  metricsFrom: []
  # The peers that may call the webhook, which must include the API server. Empty means any.
  webhookFrom: []
  apiServer:
    # The addresses behind the Service `kubernetes`, as ipBlock peers. Empty means any.
    to: []
    ports: [443, 6443]

resources:
  requests: {cpu: 50m, memory: 128Mi}
  limits: {memory: 512Mi}

# Of the operator's pod, such as {type: RuntimeDefault}. The type None sets no profile, as OpenShift's anyuid needs.
seccompProfile:
  type: RuntimeDefault

# Of the operator's pod, and of its containers. Set a key to null to remove it.
podSecurityContext:
  runAsNonRoot: true
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

# For the operator's and the webhook's containers. With HTTPS_PROXY, put $(KUBERNETES_SERVICE_HOST) in NO_PROXY.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""

monitoring:
  # Needs prometheus-operator's CRDs, unless podMonitors and rules are both turned off.
  enabled: false
  # On every object below. kube-prometheus-stack selects only those with `release: ITS-RELEASE-NAME`.
  labels: {}
  # For the PodMonitors and the PrometheusRule. Empty means the release's namespace.
  namespace: ""
  # Gives each namespace of the model pods its own PodMonitors and rules, as OpenShift's monitoring needs.
  perNamespace: false
  podMonitors:
    enabled: true
    labels: {}
    # At most 30, since the rules take rates over one minute.
    intervalSeconds: 15
    # The namespaces of the model pods. Empty means the same as watchNamespaces.
    namespaces: []
    # For a vLLM that serves TLS. It is scraped by its pod's address, which a certificate seldom names.
    vllmTlsConfig: {insecureSkipVerify: true}
  rules:
    enabled: true
    labels: {}
    # On every alert, for Alertmanager's routes.
    alertLabels: {}
    # Where you publish docs/guides/runbook.md. Each alert's runbook_url is this and the alert's anchor.
    runbookUrl: ""
    # The alerts' drift threshold. They cannot see a resource's drift.maxGrowth.
    maxGrowthMiB: 512
    # By alert name, such as GlowplugNeverWarm: {for: 1h, severity: critical}, or {enabled: false}.
    alerts: {}
  dashboard:
    enabled: true
    labels: {}
    annotations: {}
    # Empty means the release's namespace.
    namespace: ""

# Not a setting. The templates miss it when `helm upgrade --reuse-values` has brought an older chart's defaults.
defaultsVersion: 2
