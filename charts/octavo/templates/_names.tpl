{{/*
Templates that take a list take a context first, then a service: api, engine, worker or scaler.
For an engine or a worker, it must be the context of a model, from _models.tpl.
*/}}

{{/* A Service's name must start with a letter. */}}
{{- define "octavo.name" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- include "octavo.shortened" (hasPrefix "octavo" $name | ternary $name (printf "octavo-%s" $name)) -}}
{{- end }}

{{/* A StatefulSet's name, "-worker" included, can have 52 characters. */}}
{{- define "octavo.shortened" -}}
{{- if gt (len .) 45 }}{{ trunc 38 . }}-{{ sha256sum . | trunc 6 }}{{ else }}{{ . }}{{ end -}}
{{- end }}

{{/* The id of the model that a service belongs to. Empty for the release's own model, and for what all models share. */}}
{{- define "octavo.modelId" -}}
{{- if has (last .) (list "engine" "worker" "replicas") }}{{ (first .).Id }}{{ end -}}
{{- end }}

{{- define "octavo.objectName" -}}
{{- $prefix := list (include "octavo.name" (first .)) (include "octavo.modelId" .) | compact | join "-" -}}
{{- include "octavo.shortened" $prefix }}-{{ last . -}}
{{- end }}

{{/* The id is here, and not in a label of its own, since the selectors of the release's own model cannot change. */}}
{{- define "octavo.component" -}}
{{- list (include "octavo.modelId" .) (last .) | compact | join "-" -}}
{{- end }}

{{- define "octavo.releaseLabels" -}}
app.kubernetes.io/name: octavo
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Pods get these and no version, so that a new chart restarts only the pods that it changes. */}}
{{- define "octavo.selector" -}}
{{ include "octavo.releaseLabels" (first .) }}
app.kubernetes.io/component: {{ include "octavo.component" . }}
{{- end }}

{{- define "octavo.metadata" -}}
{{- $root := first . -}}
name: {{ include "octavo.objectName" . }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "octavo.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
{{- end }}

{{- define "octavo.image" -}}
{{- $root := first . }}{{ $service := last . }}{{ $image := $root.Values.image -}}
{{- $variant := eq $service "worker" | ternary (printf "worker-%s" $root.Values.device) $service -}}
{{- $tag := include "octavo.word" ($image.tag | default $root.Chart.AppVersion) -}}
{{- $usual := printf "%s/octavo-%s:%s" (trimSuffix "/" $image.registry) $variant $tag | trimPrefix "/" -}}
{{- (get $root.Values $service).image | default $usual | quote -}}
{{- end }}

{{- define "octavo.linkSecret" -}}
{{- .Values.secrets.link.name | default (printf "%s-link" (include "octavo.name" .)) -}}
{{- end }}
