"""Keeps worker groups in step with engine replicas, on Kubernetes."""
