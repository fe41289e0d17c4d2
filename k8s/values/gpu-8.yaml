# One node with 8 GPUs for each replica. The model is gated: set secrets.hubToken.name.
model:
  name: meta-llama/Meta-Llama-3-70B-Instruct
tensorParallelSize: 8
worker:
  resources:
    requests: {cpu: "16", memory: 128Gi}
  shmSize: 16Gi
  cache: {size: 200Gi}
