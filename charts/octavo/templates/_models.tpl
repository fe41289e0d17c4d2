{{/*
Each model has a context of its own, which looks like that of a release with one model: its Values are the release's,
with the model's entry laid over them. It adds the entry as Entry, and as Id the word in the names of the model's objects.
*/}}

{{/* Takes the context and a template's name, and renders that template in the context of each model. */}}
{{- define "octavo.forEachModel" -}}
{{- $root := first . }}{{ $entries := $root.Values.models | default list -}}
{{- $shared := omit $root.Values "models" "model" "lora" | deepCopy -}}
{{- $unlisted := merge (dict "id" "" "isUnlisted" true) (pick $root.Values "model" "lora") -}}
{{- range $service := list "api" "engine" "worker" -}}
{{- $flags := include "octavo.splitFlags" (include "octavo.flags" (list $root $service) | fromJson) | fromJson -}}
{{- /* No entry inherits what names the release's own model. */ -}}
{{- with $flags.naming }}{{ $_ := set $unlisted $service (dict "flags" .) }}{{ end -}}
{{- $_ := set (get $shared $service) "flags" $flags.rest -}}
{{- end -}}
{{- if ($root.Values.model).name }}{{ $entries = prepend $entries $unlisted }}{{ end -}}
{{- range $entry := deepCopy $entries -}}
{{- range $service := list "api" "engine" "worker" -}}
{{- if (get $entry $service | default dict).flags -}}
{{- $_ := set (get $entry $service) "flags" (include "octavo.dashed" (get $entry $service).flags | fromJson) -}}
{{- end -}}
{{- end -}}
{{- $values := deepCopy $shared -}}
{{- range $key, $value := omit $entry "api" -}}
{{- /* An empty section, such as `worker: {}`, changes nothing. */ -}}
{{- if or $value (not (kindIs "map" $value)) }}{{ include "octavo.override" (list $values (dict $key $value)) }}{{ end -}}
{{- end -}}
{{- include "octavo.override" (list $values.api.flags (($entry.api).flags | default dict)) -}}
{{- $id := hasKey $entry "id" | ternary $entry.id (include "octavo.defaultId" $entry.model.name) -}}
{{- $context := dict "Values" $values "Entry" $entry "Id" $id "Release" $root.Release "Chart" $root.Chart "Files" $root.Files }}
{{ include (last $) $context }}
{{- end -}}
{{- end }}

{{/* Changes the first map by the second. Maps merge, and all else replaces: also false, null and an empty map. */}}
{{- define "octavo.override" -}}
{{- $base := first . -}}
{{- range $key, $value := last . -}}
{{- if and $value (kindIs "map" $value) (kindIs "map" (get $base $key)) -}}
{{- include "octavo.override" (list (get $base $key) $value) -}}
{{- else -}}
{{- $_ := set $base $key $value -}}
{{- end -}}
{{- end -}}
{{- end }}

{{/* Takes a model's name, and keeps what an object's name may have of its last part. */}}
{{- define "octavo.defaultId" -}}
{{- regexReplaceAll "[^a-z0-9]+" (base . | lower) "-" | trunc 50 | trimAll "-" | default (sha256sum . | trunc 6) -}}
{{- end }}

{{/* As JSON, what the release's own objects must know of each model. */}}
{{- define "octavo.models" -}}
{{- $models := include "octavo.forEachModel" (list . "octavo.modelFacts") | fromYamlArray -}}
{{- if not $models -}}
{{- fail "model.name is required, or a list of models: give a Hub id, such as --set model.name=HuggingFaceTB/SmolLM2-360M-Instruct" -}}
{{- end -}}
{{- toJson $models -}}
{{- end }}

{{- define "octavo.modelFacts" -}}
- {{ dict
  "id" .Id
  "name" (include "octavo.servedName" .)
  "engines" (include "octavo.objectName" (list . "engine"))
  "workers" (include "octavo.objectName" (list . "worker"))
  "scalerWakes" (include "octavo.scalerWakes" .)
  "gatewayFlags" (include "octavo.gatewayFlags" . | fromJson) | toJson }}
{{- end }}

{{/* As JSON, a model's entry in the gateways' --models-file. What it leaves out, it takes from their command line. */}}
{{- define "octavo.gatewayFlags" -}}
{{- $flags := include "octavo.modelFlags" (list . "api") | fromYaml -}}
{{- $_ := set $flags "served-model-name" .Values.model.name -}}
{{- $_ := set $flags "engine-service" (include "octavo.objectName" (list . "engine")) -}}
{{- if (.Values.scaleToZero).enabled -}}
{{- $flags = merge $flags (dict "scale-to-zero" true "hold-timeout" .Values.worker.startupTimeoutSeconds) -}}
{{- end -}}
{{- /* An entry's hf-overrides.a replaces the whole of the command line's hf-overrides, so it must repeat hf-overrides.b. */ -}}
{{- $own := dict -}}
{{- range $name, $_ := (.Entry.api).flags }}{{ $_ := set $own (splitList "." $name | first) true }}{{ end -}}
{{- $uninherited := .Entry.isUnlisted | default false | ternary dict (include "octavo.uninheritedFlags" $flags.model | fromYaml) -}}
{{- range $name, $value := include "octavo.flags" (list . "api") | fromJson -}}
{{- if or (hasKey $flags $name) (hasKey $own (splitList "." $name | first)) -}}
{{- $_ := set $flags $name $value -}}
{{- else if hasKey $uninherited $name -}}
{{- $_ := set $flags $name (get $uninherited $name) -}}
{{- end -}}
{{- end -}}
{{- toJson $flags -}}
{{- end }}

{{/* Takes a --model. Gives the gateway's flags that suit no other model than their own, with the values that undo them. */}}
{{- define "octavo.uninheritedFlags" -}}
{tokenizer: {{ quote . }}, chat-template: "", generation-config: auto, tool-call-parser: "", reasoning-parser: ""}
{{- end }}

{{/* The gateway's flags that an entry may give. With any other, a gateway would refuse the model or the whole file. */}}
{{- define "octavo.perModelFlags" -}}
allowed-media-domains chat-template control-timeout convert default-chat-template-kwargs download-dir enable-lora
enable-per-request-metrics failover generation-config hf-overrides hold-timeout language-model-only limit-mm-per-prompt
link-server-name lora-modules max-logprobs mm-processor-kwargs override-generation-config parse-control-tokens
reasoning-parser rope-scaling routing runner seed served-model-name stall-timeout task tokenizer tool-call-parser
{{- end }}

{{/*
Where a service finds a model's files and its adapters, as JSON: for each, the `mount` of a volume, and the `path` in it.
A gateway mounts a listed model's volume whole, so that it needs no restart for another model from that volume.
*/}}
{{- define "octavo.modelFiles" -}}
{{- $root := first . }}{{ $model := $root.Values.model }}{{ $files := dict -}}
{{- if or $model.persistentVolumeClaim $model.hostPath -}}
{{- $mount := dict "name" "model" "mountPath" "/model" "subPath" $model.subPath "claim" $model.persistentVolumeClaim "hostPath" $model.hostPath -}}
{{- $path := "/model" -}}
{{- if and $root.Id (eq (last .) "api") -}}
{{- $mount = include "octavo.wholeMount" $mount | fromJson -}}
{{- $path = printf "%s/%s" $mount.mountPath ($model.subPath | default "") | clean -}}
{{- end -}}
{{- $_ := set $files "model" (dict "mount" $mount "path" $path) -}}
{{- end -}}
{{- with ($root.Values.lora).persistentVolumeClaim -}}
{{- $mount := dict "name" "adapters" "mountPath" "/adapters" "claim" . -}}
{{- /* Gateways and workers must agree on an adapter's path. */ -}}
{{- if $root.Id }}{{ $mount = include "octavo.wholeMount" $mount | fromJson }}{{ end -}}
{{- $_ := set $files "adapters" (dict "mount" $mount "path" $mount.mountPath) -}}
{{- end -}}
{{- toJson $files -}}
{{- end }}

{{- define "octavo.wholeMount" -}}
{{- $path := empty .claim | ternary (printf "/host/%s" .hostPath) (printf "/claims/%s" .claim) | clean -}}
{{- merge (dict "name" (printf "files-%s" (sha256sum $path | trunc 10)) "mountPath" $path) (pick . "claim" "hostPath") | toJson -}}
{{- end }}

{{- define "octavo.gatewayMounts" -}}
{{- range include "octavo.modelFiles" (list . "api") | fromJson }}
- {{ toJson .mount }}
{{- end }}
{{- end }}

{{/*
As JSON, the `volumes` and `volumeMounts` with which a service reads models, adapters and a trainer's checkpoints.
They are sorted, so the order of the models changes no pod. A claim is one volume, since a pod with it twice may not start.
*/}}
{{- define "octavo.storage" -}}
{{- $root := first . }}{{ $service := last . }}{{ $wanted := list -}}
{{- if eq $service "api" -}}
{{- $wanted = include "octavo.forEachModel" (list $root "octavo.gatewayMounts") | fromYamlArray -}}
{{- else if eq $service "worker" -}}
{{- range include "octavo.modelFiles" . | fromJson }}{{ $wanted = append $wanted .mount }}{{ end -}}
{{- end -}}
{{- with and (has $service (list "api" "worker")) (include "octavo.trainerDir" $root) -}}
{{- $wanted = append $wanted (dict "name" "checkpoints" "mountPath" . "claim" $root.Values.trainer.persistentVolumeClaim) -}}
{{- end -}}
{{- $byPath := dict }}{{ $bySource := dict -}}
{{- range $wanted }}{{ $_ := set $byPath .mountPath . }}{{ end -}}
{{- range $byPath }}{{ $_ := set $bySource (.claim | default .hostPath) . }}{{ end -}}
{{- $volumes := list }}{{ $mounts := list -}}
{{- range $bySource -}}
{{- $claim := dict "persistentVolumeClaim" (dict "claimName" .claim "readOnly" true) -}}
{{- $folder := dict "hostPath" (dict "path" .hostPath "type" "Directory") -}}
{{- $volumes = append $volumes (set (empty .claim | ternary $folder $claim) "name" .name) -}}
{{- end -}}
{{- range $byPath -}}
{{- $mount := dict "name" (get $bySource (.claim | default .hostPath)).name "mountPath" .mountPath "readOnly" true -}}
{{- with .subPath }}{{ $_ := set $mount "subPath" . }}{{ end -}}
{{- $mounts = append $mounts $mount -}}
{{- end -}}
{{- dict "volumes" $volumes "volumeMounts" $mounts | toJson -}}
{{- end }}

{{/* The gateways' --models-file, as a key of their ConfigMap. */}}
{{- define "octavo.modelsFile" -}}
protocol-{{ include "octavo.protocol" . }}.json
{{- end }}
