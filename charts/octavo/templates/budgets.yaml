{{- if .Values.disruptionBudgets.enabled -}}
{{ include "octavo.budget" (list . "api" (list "api")) }}
{{- include "octavo.forEachModel" (list . "octavo.replicasBudget") }}
{{- end }}

{{- /* Engines and workers share a budget: with one each, a drain could take one replica's engine and another's worker. */}}
{{- define "octavo.replicasBudget" -}}
{{- $components := list (include "octavo.component" (list . "engine")) (include "octavo.component" (list . "worker")) -}}
{{ include "octavo.budget" (list . "replicas" $components) }}
{{- end }}

{{- /* Takes the context, the budget's name, and the components that it covers. */}}
{{- define "octavo.budget" -}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "octavo.metadata" (initial .) | nindent 2 }}
spec:
  maxUnavailable: 1
  {{- /* The other pods of a replica that is down anyway must not block the drain. */}}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "octavo.releaseLabels" (first .) | nindent 6 }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: {{ toJson (last .) }}}
{{- end }}
