"""On Kubernetes, keeps worker groups in step with the engines, and orders an upgrade across a change of protocol."""
