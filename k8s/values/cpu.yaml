# A trial on any cluster, with no GPU. It needs the worker-cpu image.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
device: cpu
api:
  replicas: 1
  resources:
    requests: {cpu: 100m, memory: 256Mi}
engine:
  resources:
    requests: {cpu: 100m, memory: 128Mi}
worker:
  flags:
    max-model-len: 2k
  # The worker sizes its threads and its KV pool by these limits.
  resources:
    requests: {cpu: 250m, memory: 1Gi}
    limits: {cpu: "2", memory: 3Gi}
