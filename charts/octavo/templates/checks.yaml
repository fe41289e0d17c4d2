{{- /* Mistakes that the schema cannot see. This file renders nothing. */ -}}
{{- $v := .Values }}{{ $models := include "octavo.models" . | fromJsonArray -}}
{{- if not ($v.model).name -}}
{{- $apiFlags := include "octavo.flags" (list . "api") | fromJson -}}
{{- $given := (include "octavo.splitFlags" $apiFlags | fromJson).naming -}}
{{- range $name, $_ := include "octavo.uninheritedFlags" "" | fromYaml }}{{ $given = merge $given (pick $apiFlags $name) }}{{ end -}}
{{- $places := dict "model" $v.model "lora" $v.lora "api.flags" $given -}}
{{- range $service := list "engine" "worker" -}}
{{- $flags := include "octavo.flags" (list $ $service) | fromJson -}}
{{- $_ := set $places (print $service ".flags") (include "octavo.splitFlags" $flags | fromJson).naming -}}
{{- end -}}
{{- range $place, $values := $places -}}
{{- range $key, $value := $values -}}
{{- if $value }}{{ fail (printf "%s.%s needs model.name, since no entry of models inherits it" $place $key) }}{{ end -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- $_ := include "octavo.forEachModel" (list . "octavo.checkModel") -}}

{{- /* A request's `model` may name a model, an adapter or an alias. */ -}}
{{- $names := list }}{{ $adapters := list }}{{ $ids := list -}}
{{- range $models -}}
{{- $names = concat $names (include "octavo.words" (get .gatewayFlags "served-model-name") | fromJsonArray | uniq) -}}
{{- range include "octavo.words" (get .gatewayFlags "lora-modules") | fromJsonArray -}}
{{- if not (hasPrefix "{" .) }}{{ $adapters = append $adapters (splitList "=" . | first) }}{{ end -}}
{{- end -}}
{{- end -}}
{{- $taken := dict -}}
{{- range concat $names $adapters (keys ($v.aliases | default dict)) -}}
{{- if hasKey $taken . -}}
{{- fail (printf "two models, adapters or aliases have the name %q: api.flags.served-model-name gives a model another" .) -}}
{{- end -}}
{{- $_ := set $taken . true -}}
{{- end -}}
{{- range $models -}}
{{- if has .id $ids }}{{ fail (printf "two models have the id %q, which names their pods: give %s another `id`" .id .name) }}{{ end -}}
{{- $ids = append $ids .id -}}
{{- end -}}
{{- range $alias, $given := $v.aliases -}}
{{- $weights := kindIs "string" $given | ternary (dict (toString $given) 1) $given -}}
{{- range $name, $_ := $weights -}}
{{- if not (has $name $names) }}{{ fail (printf "aliases.%s names %q, and the models are %s" $alias $name (join ", " $names)) }}{{ end -}}
{{- end -}}
{{- if not (compact (values $weights)) }}{{ fail (printf "aliases.%s needs a weight above 0" $alias) }}{{ end -}}
{{- end -}}

{{- with include "octavo.rangeMistake" (list "api.autoscaling" $v.api.autoscaling) }}{{ fail . }}{{ end -}}
{{- if and $v.api.autoscaling.enabled (not (dig "resources" "requests" "cpu" "" $v.api)) -}}
{{- fail "api.autoscaling.enabled needs api.resources.requests.cpu, of which its target is a share" -}}
{{- end -}}
{{- if and $v.ingress.tlsSecret (not $v.ingress.host) -}}
{{- fail "ingress.tlsSecret needs ingress.host" -}}
{{- end -}}

{{- if and ($v.httpRoute).enabled (not $v.httpRoute.parentRefs) -}}
{{- fail "httpRoute.enabled needs httpRoute.parentRefs, such as [{name: web, namespace: gateways}]" -}}
{{- end -}}
{{- if and ($v.trainer).enabled (not (or ($v.secrets.adminKey).name $v.api.allowUnauthenticated)) -}}
{{- fail "trainer.enabled needs secrets.adminKey.name, or api.allowUnauthenticated=true if any client may replace the weights" -}}
{{- end -}}
{{- if and (($v.tls).api).clientCASecretName (not $v.tls.api.secretName) -}}
{{- fail "tls.api.clientCASecretName needs tls.api.secretName" -}}
{{- end -}}
{{- /* A Secret that is not there yet may be on its way, from cert-manager. */ -}}
{{- range $service := list "api" "engine" -}}
{{- range $volume := include "octavo.tlsVolumes" (list $ $service) | fromJson -}}
{{- $live := and $volume.secret (lookup "v1" "Secret" $.Release.Namespace $volume.secret) -}}
{{- range $key := get $volume "keys" -}}
{{- if and $live (not (dig "data" $key "" $live)) -}}
{{- fail (printf "the Secret %s, which the value tls names, has no %s" $volume.secret $key) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- with include "octavo.flagMistake" (list . "scaler") }}{{ fail . }}{{ end -}}
{{- include "octavo.checkAccess" . -}}

{{- define "octavo.checkModel" -}}
{{- with include "octavo.modelMistake" . -}}
{{- fail (empty $.Id | ternary . (printf "for %s in models: %s" $.Values.model.name .)) -}}
{{- end -}}
{{- end }}

{{- /* The first mistake in a model's values, in words. Empty if there is none. */}}
{{- define "octavo.modelMistake" -}}
{{- $v := .Values }}{{ $mounted := or $v.model.persistentVolumeClaim $v.model.hostPath -}}
{{- $cache := $v.worker.cache | default dict }}{{ $resources := $v.worker.resources | default dict }}{{ $gpu := $v.worker.gpuResource -}}
{{- $apiFlags := include "octavo.flags" (list . "api") | fromJson -}}
{{- if and $v.model.persistentVolumeClaim $v.model.hostPath -}}
give model.persistentVolumeClaim or model.hostPath, not both
{{- else if and $v.model.subPath (not $mounted) -}}
model.subPath needs model.persistentVolumeClaim or model.hostPath
{{- else if and $v.model.revision $mounted -}}
model.revision is for a model from the Hub, and this one is on a volume
{{- else if mod $v.tensorParallelSize $v.nodesPerReplica -}}
tensorParallelSize {{ $v.tensorParallelSize }} does not divide over nodesPerReplica {{ $v.nodesPerReplica }}: it counts the GPUs of all nodes together
{{- else if or (hasKey ($resources.requests | default dict) $gpu) (hasKey ($resources.limits | default dict) $gpu) -}}
worker.resources must not name {{ $gpu }}: the count follows from tensorParallelSize
{{- else if gt (len (compact (list $cache.size $cache.persistentVolumeClaim $cache.hostPath))) 1 -}}
give at most one of worker.cache.size, worker.cache.persistentVolumeClaim and worker.cache.hostPath
{{- else if and $v.autoscaling.keda.enabled (not $v.autoscaling.keda.prometheusAddress) -}}
autoscaling.keda.enabled needs autoscaling.keda.prometheusAddress
{{- else if and ($v.scaleToZero).enabled (or (get $apiFlags "no-failover") (eq (toString (get $apiFlags "failover")) "false")) -}}
scaleToZero holds requests, which needs the gateways' failover
{{- else -}}
{{- or
  (include "octavo.rangeMistake" (list "autoscaling" $v.autoscaling))
  (include "octavo.flagMistake" (list . "api"))
  (include "octavo.flagMistake" (list . "engine"))
  (include "octavo.flagMistake" (list . "worker"))
  (include "octavo.entryMistake" .) -}}
{{- end -}}
{{- end }}

{{- define "octavo.entryMistake" -}}
{{- $known := regexSplit "\\s" (include "octavo.perModelFlags" .) -1 }}{{ $mistakes := list -}}
{{- range $given, $value := (.Entry.api).flags -}}
{{- if not (has (splitList "." $given | first | trimPrefix "no-") $known) -}}
{{- $mistakes = append $mistakes (printf "api.flags.%s is not one of the flags that a model may have: %s" $given (join ", " $known)) -}}
{{- else if kindIs "invalid" $value -}}
{{- $mistakes = append $mistakes (printf "api.flags.%s needs a value, since null cannot undo the gateways' command line" $given) -}}
{{- end -}}
{{- end -}}
{{- first $mistakes | default "" -}}
{{- end }}

{{- /* Takes the name of an autoscaler's values, and those. */}}
{{- define "octavo.rangeMistake" -}}
{{- $name := first . }}{{ $range := last . -}}
{{- if gt (int $range.minReplicas) (int $range.maxReplicas) -}}
{{ $name }}.minReplicas {{ $range.minReplicas }} is above {{ $name }}.maxReplicas {{ $range.maxReplicas }}
{{- end -}}
{{- end }}

{{- define "octavo.flagMistake" -}}
{{- $values := dict "model" "model.name" "revision" "model.revision" "device" "device" "port" "service.port"
  "tensor-parallel-size" "tensorParallelSize" "nnodes" "nodesPerReplica" "data-parallel-size" "replicas"
  "api-key" "secrets.apiKey" "link-secret" "secrets.link" "tenants" "secrets.tenants" "hf-token" "secrets.hubToken"
  "admin-key" "secrets.adminKey" "models-file" "models"
  "ssl-certfile" "tls.api" "link-ca-certs" "tls.link" "engine-tls-address" "tls.link" "scale-to-zero-after" "scaleToZero" -}}
{{- $wiring := list "host" "engine-address" "engine-service" "worker-address" "status-address" "node-rank" "master-addr" "selector" -}}
{{- $service := last . }}{{ $mistakes := list -}}
{{- range $given, $_ := include "octavo.flags" . | fromJson -}}
{{- $flag := splitList "." $given | first -}}
{{- if hasKey $values $flag -}}
{{- $mistakes = append $mistakes (printf "%s.flags.%s is the chart's to set: use the value %s" $service $flag (get $values $flag)) -}}
{{- else if has $flag $wiring -}}
{{- $mistakes = append $mistakes (printf "%s.flags.%s is the chart's to set: it links the services" $service $flag) -}}
{{- end -}}
{{- end -}}
{{- join "; " $mistakes -}}
{{- end }}
