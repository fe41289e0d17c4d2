{{/* A value as a command line spells it. Go would print a large number from a values file as 4e+09. */}}
{{- define "octavo.word" -}}
{{- if kindIs "string" . }}{{ . }}{{ else }}{{ toRawJson . }}{{ end -}}
{{- end }}

{{/* A service's flags, as JSON. Underscores work as dashes, and that spelling wins since the defaults never use it. */}}
{{- define "octavo.flags" -}}
{{- $flags := dict -}}
{{- range $name, $value := (get (first .).Values (last .)).flags -}}
{{- if not (kindIs "invalid" $value) }}{{ $_ := set $flags ($name | replace "_" "-" | trimPrefix "--") $value }}{{ end -}}
{{- end -}}
{{- toJson $flags -}}
{{- end }}

{{/* A container's args. Takes the context, the service, and the flags that the chart gives unless the values do. */}}
{{- define "octavo.args" -}}
{{- $flags := merge (dict "dual-stack" true) (last .) -}}
{{- range $name, $value := include "octavo.flags" (initial .) | fromJson }}{{ $_ := set $flags $name $value }}{{ end -}}
{{- $args := list -}}
{{- range $name, $value := $flags -}}
{{- if kindIs "bool" $value -}}
{{- $args = append $args (printf "--%s%s" (ternary "" "no-" $value) $name) -}}
{{- else -}}
{{- range kindIs "slice" $value | ternary $value (list $value) -}}
{{- /* The kubelet expands $(NAME), and reads $$ as $. */ -}}
{{- $args = append $args (printf "--%s=%s" $name (include "octavo.word" . | replace "$" "$$")) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- toYaml $args -}}
{{- end }}

{{- define "octavo.modelFlags" -}}
{{- $model := .Values.model -}}
{{- if or $model.persistentVolumeClaim $model.hostPath -}}
model: /model
{{- else -}}
model: {{ $model.name | quote }}
{{- with $model.revision }}
revision: {{ quote . }}
{{- end }}
{{- end -}}
{{- if or (.Values.lora).modules (and (.Values.trainer).enabled .Values.trainer.lora) }}
enable-lora: true
{{- end }}
{{- with (.Values.lora).modules }}
lora-modules:
  {{- range $name, $source := . }}
  - {{ printf "%s=%s" $name $source | quote }}
  {{- end }}
{{- end -}}
{{- end }}

{{/* Where the trainer's claim is mounted. Empty if there is none. */}}
{{- define "octavo.trainerDir" -}}
{{- with .Values.trainer }}{{ if and .enabled .persistentVolumeClaim }}{{ .mountPath | default "/checkpoints" }}{{ end }}{{ end -}}
{{- end }}

{{/* The first of the model's names in the API. */}}
{{- define "octavo.servedName" -}}
{{- $given := get (include "octavo.flags" (list . "api") | fromJson) "served-model-name" | default .Values.model.name -}}
{{- if kindIs "slice" $given }}{{ first $given }}{{ else }}{{ $given }}{{ end -}}
{{- end }}

{{/* The gateways' --root-path as they read it: empty, or with a slash before it and none after. */}}
{{- define "octavo.rootPath" -}}
{{- with get (include "octavo.flags" (list . "api") | fromJson) "root-path" | toString | trimAll "/" }}/{{ . }}{{ end -}}
{{- end }}

{{/* The drain, which lasts up to --shutdown-timeout, and some seconds to exit. */}}
{{- define "octavo.graceSeconds" -}}
{{- $flags := include "octavo.flags" . | fromJson -}}
{{- add (dig "shutdown-timeout" 30 $flags | float64 | ceil) 10 -}}
{{- end }}
