{{/* A value as a command line spells it. Go would print a large number from a values file as 4e+09. */}}
{{- define "octavo.word" -}}
{{- if kindIs "string" . }}{{ . }}{{ else }}{{ toRawJson . }}{{ end -}}
{{- end }}

{{/* The words of a flag that takes one or more, as JSON. */}}
{{- define "octavo.words" -}}
{{- $words := list -}}
{{- range kindIs "slice" . | ternary . (list .) }}{{ $words = append $words (include "octavo.word" .) }}{{ end -}}
{{- compact $words | toJson -}}
{{- end }}

{{/* Takes a map of flags, and gives it as JSON. Underscores work as dashes, and that spelling wins since the defaults never use it. */}}
{{- define "octavo.dashed" -}}
{{- $flags := dict -}}
{{- range $name, $value := . }}{{ $_ := set $flags ($name | replace "_" "-" | trimPrefix "--") $value }}{{ end -}}
{{- toJson $flags -}}
{{- end }}

{{/* A service's flags, as JSON. */}}
{{- define "octavo.flags" -}}
{{- $flags := include "octavo.dashed" (get (first .).Values (last .)).flags | fromJson -}}
{{- range $name, $value := $flags }}{{ if kindIs "invalid" $value }}{{ $_ := unset $flags $name }}{{ end }}{{ end -}}
{{- toJson $flags -}}
{{- end }}

{{/* Takes a map of flags. Gives as JSON those that name one model, as `naming`, and the `rest`. */}}
{{- define "octavo.splitFlags" -}}
{{- $naming := pick . "served-model-name" "lora-modules" }}{{ $rest := deepCopy . -}}
{{- range $name, $_ := $naming }}{{ $_ := unset $rest $name }}{{ end -}}
{{- dict "naming" $naming "rest" $rest | toJson -}}
{{- end }}

{{/* A container's args. Takes the context, the service, and the flags that the chart gives unless the values do. */}}
{{- define "octavo.args" -}}
{{- $flags := merge (dict "dual-stack" true) (last .) -}}
{{- range $name, $value := include "octavo.flags" (initial .) | fromJson }}{{ $_ := set $flags $name $value }}{{ end -}}
{{- /* What names a model is in its entry of the gateways' file. */ -}}
{{- if eq (index . 1) "api" }}{{ $flags = (include "octavo.splitFlags" $flags | fromJson).rest }}{{ end -}}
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
{{- $v := (first .).Values }}{{ $files := include "octavo.modelFiles" . | fromJson -}}
model: {{ ($files.model).path | default $v.model.name | quote }}
{{- with $v.model.revision }}
revision: {{ quote . }}
{{- end }}
{{- if or ($v.lora).modules (and ($v.trainer).enabled $v.trainer.lora) }}
enable-lora: true
{{- end }}
{{- with ($v.lora).modules }}
lora-modules:
  {{- $folder := printf "%s/" (($files.adapters).path | default "/adapters") }}
  {{- range $name, $source := . }}
  - {{ printf "%s=%s" $name (regexReplaceAllLiteral "^/adapters/" $source $folder) | quote }}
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
