# One GPU of 24 GB or more for each replica. The model is gated: set secrets.hubToken.name.
model:
  name: meta-llama/Meta-Llama-3-8B-Instruct
worker:
  resources:
    requests: {cpu: "2", memory: 16Gi}
  cache: {size: 50Gi}
