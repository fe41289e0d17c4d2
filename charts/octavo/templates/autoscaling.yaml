{{- include "octavo.forEachModel" (list . "octavo.autoscaler") }}
{{- with .Values.api.autoscaling }}
{{- if .enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "octavo.metadata" (list $ "api") | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "octavo.name" $ }}-api}
  {{- pick . "minReplicas" "maxReplicas" (empty .behavior | ternary "" "behavior") | toYaml | nindent 2 }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ .targetCPUUtilization }}}
{{- end }}
{{- end }}

{{- define "octavo.autoscaler" -}}
{{- $engines := include "octavo.objectName" (list . "engine") -}}
{{- with .Values.autoscaling }}
{{- if .keda.enabled }}
{{- $sleeps := ($.Values.scaleToZero).enabled }}
{{- $load := printf `sum(max by (pod) (octavo_requests_in_flight{namespace="%s",pod=~"%s-[0-9]+"}))` $.Release.Namespace $engines }}
{{- $triggers := list (dict "query" $load "threshold" .targetRequestsInFlight) }}
{{- if $sleeps }}
{{- $idle := printf `min(octavo_idle_seconds{namespace="%s",pod=~"%s-api-[^-]+-[^-]+",model_name=%q})`
  $.Release.Namespace (include "octavo.name" $) (include "octavo.servedName" $) }}
{{- /* Asleep, no engine has a series. The second is 1 until the quiet time is over, however short a request was. */}}
{{- $triggers = list
  (dict "query" (printf "%s or 0 * %s" $load $idle) "threshold" .targetRequestsInFlight)
  (dict "query" (printf "%s < bool %s" $idle (include "octavo.quietSeconds" $)) "threshold" 1) }}
{{- end }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "octavo.metadata" (list $ "engine") | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: {{ $engines }}}
  minReplicaCount: {{ .minReplicas }}
  maxReplicaCount: {{ .maxReplicas }}
  {{- if $sleeps }}
  idleReplicaCount: 0
  pollingInterval: 5
  cooldownPeriod: 30
  {{- end }}
  {{- with .behavior }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        {{- toYaml . | nindent 8 }}
  {{- end }}
  triggers:
    {{- $keda := .keda }}
    {{- range $triggers }}
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote $keda.prometheusAddress }}
        query: {{ quote .query }}
        threshold: {{ quote .threshold }}
        {{- /* No series means that Prometheus has lost sight of the pods, not that they are idle. */}}
        ignoreNullValues: "false"
        {{- with $keda.authModes }}
        authModes: {{ quote . }}
        {{- end }}
      {{- with $keda.authentication }}
      authenticationRef: {name: {{ quote . }}}
      {{- end }}
    {{- end }}
{{- else if .enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- /* No HPA of KEDA's has ever had this name. Helm would adopt one that had, and it would go with its ScaledObject. */}}
  {{- include "octavo.metadata" (list $ "replicas") | nindent 2 }}
  {{- /* In a change to KEDA the ScaledObject comes before this goes, and KEDA's webhook would else refuse it. */}}
  annotations: {validations.keda.sh/hpa-ownership: "false"}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: {{ $engines }}}
  {{- pick . "minReplicas" "maxReplicas" "behavior" | toYaml | nindent 2 }}
  metrics:
    - type: Pods
      pods:
        metric: {name: octavo_requests_in_flight}
        target: {type: AverageValue, averageValue: {{ quote .targetRequestsInFlight }}}
{{- end }}
{{- end }}
{{- end }}
