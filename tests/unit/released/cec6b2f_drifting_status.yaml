# What the operator of cec6b2f stores for two pods, of which the second has had its cache flushed.
observedGeneration: 1
replicas: 2
readyReplicas: 2
updatedReplicas: 2
overdueReplicas: 0
selector: glowplug.dev/name=m
conditions:
- type: Ready
  status: 'True'
  reason: Warm
  message: 2 of 2 pods are serving.
  lastTransitionTime: '2026-01-01T00:00:30Z'
  observedGeneration: 1
- type: Reconciling
  status: 'False'
  reason: Warm
  message: ''
  lastTransitionTime: '2026-01-01T00:00:30Z'
  observedGeneration: 1
- type: Stalled
  status: 'False'
  reason: Warm
  message: ''
  lastTransitionTime: '2026-01-01T00:00:05Z'
  observedGeneration: 1
- type: Drifting
  status: 'True'
  reason: Flushed
  message: 'Pod m-2, engine 0, rank 0: something emptied the allocator''s cache (segments freed: 1), and reserved
    memory went from 8,000 MiB to 8,000 MiB. Rewarm the pod, and look for what calls torch.cuda.empty_cache().'
  lastTransitionTime: '2026-01-01T00:00:45Z'
  observedGeneration: 1
- type: Repairing
  status: 'False'
  reason: NotAllowed
  message: Pod m-2 is not repaired. It needs a Rewarm, and spec.drift.action is Report.
  lastTransitionTime: '2026-01-01T00:00:05Z'
  observedGeneration: 1
- type: Outdated
  status: 'False'
  reason: Current
  message: ''
  lastTransitionTime: '2026-01-01T00:00:05Z'
  observedGeneration: 1
warnings: []
repairs: []
