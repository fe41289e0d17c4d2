{{/*
A handover is an upgrade in which new gateways cannot use the running engines. The chart then holds the rollouts of
gateways and engines back, and the scaler lifts the holds in turn. octavo_scaler/handover.py has the steps.
*/}}

{{- define "octavo.protocol" -}}
{{- index .Chart.Annotations "octavo/protocol" -}}
{{- end }}

{{/* How many of a model's replicas stay as they are for the old gateways: half, rounded up. Empty if it needs no handover. */}}
{{- define "octavo.handover" -}}
{{- $v := .Values -}}
{{- $live := lookup "apps/v1" "StatefulSet" .Release.Namespace (include "octavo.objectName" (list . "engine")) -}}
{{- $count := or $v.autoscaling.enabled $v.autoscaling.keda.enabled | ternary $v.autoscaling.maxReplicas $v.replicas -}}
{{- $isNeeded := $v.forceHandover -}}
{{- $kept := div (add1 $count) 2 -}}
{{- with $live.spec -}}
{{- $hasOtherProtocol := ne (get .template.metadata.labels "octavo/protocol") (include "octavo.protocol" $) -}}
{{- $gatewaysUseTLS := (include "octavo.tlsVolumes" (list $ "api") | fromJson).link -}}
{{- $lacksTLS := and $gatewaysUseTLS (not (contains "grpc-tls" (toJson .template.spec.containers))) -}}
{{- $isNeeded = or $isNeeded $hasOtherProtocol $lacksTLS -}}
{{- if include "octavo.isAutoscaled" $ }}{{ $kept = div (add1 .replicas) 2 }}{{ end -}}
{{- $kept = min $kept .replicas -}}
{{- end -}}
{{- if dig "metadata" "annotations" "octavo/handover" "" $live -}}
{{- /* One is under way. The scaler may have lowered the number, and Helm would report any other as a conflict. */ -}}
{{- dig "spec" "updateStrategy" "rollingUpdate" "partition" 0 $live | int -}}
{{- else if and $isNeeded $kept -}}
{{- $kept -}}
{{- end -}}
{{- end }}

{{/* Empty unless a model of the release needs one. */}}
{{- define "octavo.isHandover" -}}
{{- include "octavo.forEachModel" (list . "octavo.handover") | trim -}}
{{- end }}

{{/* A handover takes a model load for each replica. Kubernetes reads this number as no deadline. */}}
{{- define "octavo.noDeadline" -}}
progressDeadlineSeconds: 2147483647
{{- end }}
