apiVersion: v2
name: octavo
description: An LLM inference server with vLLM's API, as gateways, engines and workers
type: application
version: 0.3.0
appVersion: 0.3.0
# For the pod-index label, the sleep hook and matchLabelKeys.
kubeVersion: ">=1.31.0-0"
annotations:
  # The images' PROTOCOL_VERSION. An upgrade that changes it is a handover: see templates/_handover.tpl.
  octavo/protocol: "4"
