{{- if .Values.disruptionBudgets.enabled -}}
{{- /* Engines and workers share a budget: with one each, a drain could take one replica's engine and another's worker. */ -}}
{{- range $budget, $services := dict "api" (list "api") "replicas" (list "engine" "worker") }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "octavo.metadata" (list $ $budget) | nindent 2 }}
spec:
  maxUnavailable: 1
  {{- /* The other pods of a replica that is down anyway must not block the drain. */}}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "octavo.releaseLabels" $ | nindent 6 }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: {{ toJson $services }}}
{{- end }}
{{- end }}
