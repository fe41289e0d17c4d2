#!/bin/sh
# Prints the chart as plain manifests. Its arguments go to helm template.
set -eu
here=$(dirname "$0")
echo '# Rendered from charts/octavo by `make manifests`. Patch it in kustomization.yaml; do not edit it.'
manifests=$("${HELM:-helm}" template octavo "$here/../charts/octavo" --namespace octavo --kube-version 1.31.0 \
    --skip-tests --set secrets.link.name=octavo-link "$@")
# Releases of Helm differ in their blank lines.
printf '%s\n' "$manifests" | sed '/^ *$/d'
