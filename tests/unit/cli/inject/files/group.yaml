apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: wide
spec:
  leaderWorkerTemplate:
    size: 2
    leaderTemplate:
      spec:
        containers:
          - name: vllm
            image: vllm/vllm-openai:v1
            args: [acme/m, --nnodes=2]
    workerTemplate:
      spec:
        containers:
          - name: vllm
            image: vllm/vllm-openai:v1
            args: [acme/m, --nnodes=2, --node-rank=1, --headless]
