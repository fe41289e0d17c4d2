"""From a model's files to a runner that is ready for steps: the device, the weights and the KV pool."""
