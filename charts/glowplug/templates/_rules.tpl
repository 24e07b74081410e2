{{/* What the operator may do wherever it manages models. */}}
{{- define "glowplug.rules" -}}
- apiGroups: [glowplug.dev]
  resources: [vllmdeployments]
  verbs: [get, list, watch]
- apiGroups: [glowplug.dev]
  resources: [vllmdeployments/status]
  verbs: [patch]
# OpenShift asks for this before it lets a child block its owner's deletion.
- apiGroups: [glowplug.dev]
  resources: [vllmdeployments/finalizers]
  verbs: [update]
# No delete: the garbage collector removes the children.
- apiGroups: [apps]
  resources: [deployments]
  verbs: [get, list, watch, create, patch]
{{- if or (not .Values.watchNamespaces) .Values.grantLeaderWorkerSets }}
# For spec.nodes. It needs no CRD. A namespace's admin lacks this right, and so could not install the Role.
- apiGroups: [leaderworkerset.x-k8s.io]
  resources: [leaderworkersets]
  verbs: [get, create, patch]
{{- end }}
# A rollback takes the earlier pod template from its ReplicaSet.
- apiGroups: [apps]
  resources: [replicasets]
  verbs: [list]
- apiGroups: [""]
  resources: [services]
  verbs: [get, list, watch, create, patch]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [get, list, watch, create, patch]
# A repair is an annotation on the pod, and so is the list of its siblings.
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch, patch]
# Only for dry-run evictions, which check every PodDisruptionBudget before a repair.
- apiGroups: [""]
  resources: [pods/eviction]
  verbs: [create]
# Only the kubelet's events say why a volume cannot be mounted.
- apiGroups: [""]
  resources: [events]
  verbs: [list, create]
{{- end }}
