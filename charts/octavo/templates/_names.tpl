{{/* Templates that take a list take the chart's context first, then a service: api, engine, worker or scaler. */}}

{{/* A StatefulSet's name, "-worker" included, can have 52 characters. A Service's must start with a letter. */}}
{{- define "octavo.name" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- if not (hasPrefix "octavo" $name) }}{{ $name = printf "octavo-%s" $name }}{{ end -}}
{{- if gt (len $name) 45 }}{{ $name = printf "%s-%s" (trunc 38 $name) (sha256sum $name | trunc 6) }}{{ end -}}
{{- $name -}}
{{- end }}

{{- define "octavo.releaseLabels" -}}
app.kubernetes.io/name: octavo
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Pods get these and no version, so that a new chart restarts only the pods that it changes. */}}
{{- define "octavo.selector" -}}
{{ include "octavo.releaseLabels" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "octavo.metadata" -}}
{{- $root := first . -}}
name: {{ include "octavo.name" $root }}-{{ last . }}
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
