# Two nodes with 8 GPUs each for each replica. The model is gated: set secrets.hubToken.name.
model:
  name: meta-llama/Meta-Llama-3-70B-Instruct
tensorParallelSize: 16
nodesPerReplica: 2
worker:
  resources:
    requests: {cpu: "16", memory: 128Gi}
    # Every layer crosses the network, so use RDMA if the cluster has it. The name is your device plugin's.
    # limits: {rdma/hca: 1}
  shmSize: 16Gi
  cache: {size: 200Gi}
