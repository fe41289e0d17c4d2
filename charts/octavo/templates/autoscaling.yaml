{{- $name := include "octavo.name" . -}}
{{- with .Values.autoscaling }}
{{- if .keda.enabled }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "octavo.metadata" (list $ "engine") | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: {{ $name }}-engine}
  minReplicaCount: {{ .minReplicas }}
  maxReplicaCount: {{ .maxReplicas }}
  {{- with .behavior }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        {{- toYaml . | nindent 8 }}
  {{- end }}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote .keda.prometheusAddress }}
        query: sum(max by (pod) (octavo_requests_in_flight{namespace="{{ $.Release.Namespace }}",pod=~"{{ $name }}-engine-[0-9]+"}))
        threshold: {{ quote .targetRequestsInFlight }}
        {{- /* No series means that Prometheus has lost sight of the engines, not that they are idle. */}}
        ignoreNullValues: "false"
        {{- with .keda.authModes }}
        authModes: {{ quote . }}
        {{- end }}
      {{- with .keda.authentication }}
      authenticationRef: {name: {{ quote . }}}
      {{- end }}
{{- else if .enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "octavo.metadata" (list $ "engine") | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: {{ $name }}-engine}
  {{- pick . "minReplicas" "maxReplicas" "behavior" | toYaml | nindent 2 }}
  metrics:
    - type: Pods
      pods:
        metric: {name: octavo_requests_in_flight}
        target: {type: AverageValue, averageValue: {{ quote .targetRequestsInFlight }}}
{{- end }}
{{- end }}
{{- with .Values.api.autoscaling }}
{{- if .enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "octavo.metadata" (list $ "api") | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}-api}
  {{- pick . "minReplicas" "maxReplicas" (empty .behavior | ternary "" "behavior") | toYaml | nindent 2 }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ .targetCPUUtilization }}}
{{- end }}
{{- end }}
