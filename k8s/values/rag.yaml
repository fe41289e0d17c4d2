# A chat model on a GPU, with an embedder and a reranker on CPUs. It needs both of the workers' images.
# The chat model is gated: set secrets.hubToken.name.
models:
  - id: chat
    model: {name: meta-llama/Meta-Llama-3-8B-Instruct}
    worker:
      resources:
        requests: {memory: 16Gi}
      cache: {size: 50Gi}
  - id: embed
    model: {name: sentence-transformers/all-MiniLM-L6-v2}
    device: cpu
    worker: &small
      resources:
        requests: {cpu: "1", memory: 1Gi}
        limits: {cpu: "2", memory: 2Gi}
  - id: rerank
    model: {name: cross-encoder/ms-marco-MiniLM-L6-v2}
    device: cpu
    worker: *small
    scaleToZero: {enabled: true}
