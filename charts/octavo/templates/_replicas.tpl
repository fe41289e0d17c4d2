{{/*
A workload's count. Takes the context, the workload's kind and service, whether it is autoscaled, and its fixed count.

An autoscaled workload is rendered with no count, so that an upgrade leaves the autoscaler's alone. But Kubernetes resets
a count that disappears to 1, so a workload that once had a fixed count goes on being rendered with its present one.
*/}}
{{- define "octavo.replicas" -}}
{{- $root := first . -}}
{{- if index . 3 -}}
{{- $name := include "octavo.objectName" (list $root (index . 2)) -}}
{{- $live := lookup "apps/v1" (index . 1) $root.Release.Namespace $name -}}
{{- if dig "metadata" "annotations" "octavo/has-count" "" $live }}{{ $live.spec.replicas }}{{ end -}}
{{- else -}}
{{- last . | int -}}
{{- end -}}
{{- end }}

{{/* Empty if the value `replicas` sets the count of engines. */}}
{{- define "octavo.isAutoscaled" -}}
{{- if or .Values.autoscaling.enabled .Values.autoscaling.keda.enabled (.Values.scaleToZero).enabled }}true{{ end -}}
{{- end }}

{{- define "octavo.quietSeconds" -}}
{{- .Values.scaleToZero.quietSeconds | default 900 | int -}}
{{- end }}

{{/* Empty unless it is our scaler that brings the replicas back from zero, where an HPA would leave them. */}}
{{- define "octavo.scalerWakes" -}}
{{- if and (or (.Values.scaleToZero).enabled .Values.autoscaling.enabled) (not .Values.autoscaling.keda.enabled) }}true{{ end -}}
{{- end }}
