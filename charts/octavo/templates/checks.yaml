{{- /* Mistakes that the schema cannot see. This file renders nothing. */ -}}
{{- $v := .Values -}}
{{- if not $v.model.name -}}
{{- fail "model.name is required: give a Hub id, such as --set model.name=HuggingFaceTB/SmolLM2-360M-Instruct" -}}
{{- end -}}
{{- if and $v.model.persistentVolumeClaim $v.model.hostPath -}}
{{- fail "give model.persistentVolumeClaim or model.hostPath, not both" -}}
{{- end -}}
{{- $mounted := or $v.model.persistentVolumeClaim $v.model.hostPath -}}
{{- if and $v.model.subPath (not $mounted) -}}
{{- fail "model.subPath needs model.persistentVolumeClaim or model.hostPath" -}}
{{- end -}}
{{- if and $v.model.revision $mounted -}}
{{- fail "model.revision is for a model from the Hub, and this one is on a volume" -}}
{{- end -}}

{{- if mod $v.tensorParallelSize $v.nodesPerReplica -}}
{{- fail (printf "tensorParallelSize %v does not divide over nodesPerReplica %v: it counts the GPUs of all nodes together" $v.tensorParallelSize $v.nodesPerReplica) -}}
{{- end -}}
{{- range $kind := list "requests" "limits" -}}
{{- if hasKey (dig "resources" $kind dict $v.worker) $v.worker.gpuResource -}}
{{- fail (printf "worker.resources.%s must not name %s: the count follows from tensorParallelSize" $kind $v.worker.gpuResource) -}}
{{- end -}}
{{- end -}}
{{- with $v.worker.cache -}}
{{- if gt (len (compact (list .size .persistentVolumeClaim .hostPath))) 1 -}}
{{- fail "give at most one of worker.cache.size, worker.cache.persistentVolumeClaim and worker.cache.hostPath" -}}
{{- end -}}
{{- end -}}

{{- range $name, $range := dict "autoscaling" $v.autoscaling "api.autoscaling" $v.api.autoscaling -}}
{{- if gt (int $range.minReplicas) (int $range.maxReplicas) -}}
{{- fail (printf "%s.minReplicas %v is above %s.maxReplicas %v" $name $range.minReplicas $name $range.maxReplicas) -}}
{{- end -}}
{{- end -}}
{{- if and $v.autoscaling.keda.enabled (not $v.autoscaling.keda.prometheusAddress) -}}
{{- fail "autoscaling.keda.enabled needs autoscaling.keda.prometheusAddress" -}}
{{- end -}}
{{- if and $v.api.autoscaling.enabled (not (dig "resources" "requests" "cpu" "" $v.api)) -}}
{{- fail "api.autoscaling.enabled needs api.resources.requests.cpu, of which its target is a share" -}}
{{- end -}}
{{- if and $v.ingress.tlsSecret (not $v.ingress.host) -}}
{{- fail "ingress.tlsSecret needs ingress.host" -}}
{{- end -}}

{{- if and ($v.httpRoute).enabled (not $v.httpRoute.parentRefs) -}}
{{- fail "httpRoute.enabled needs httpRoute.parentRefs, such as [{name: web, namespace: gateways}]" -}}
{{- end -}}
{{- $apiFlags := include "octavo.flags" (list . "api") | fromJson -}}
{{- if and ($v.scaleToZero).enabled (or (get $apiFlags "no-failover") (eq (toString (get $apiFlags "failover")) "false")) -}}
{{- fail "scaleToZero holds requests, which needs the gateways' failover" -}}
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
{{- $values := dict "model" "model.name" "revision" "model.revision" "device" "device" "port" "service.port"
  "tensor-parallel-size" "tensorParallelSize" "nnodes" "nodesPerReplica" "data-parallel-size" "replicas"
  "api-key" "secrets.apiKey" "link-secret" "secrets.link" "tenants" "secrets.tenants" "hf-token" "secrets.hubToken"
  "admin-key" "secrets.adminKey"
  "ssl-certfile" "tls.api" "link-ca-certs" "tls.link" "engine-tls-address" "tls.link" "scale-to-zero-after" "scaleToZero" -}}
{{- $wiring := list "host" "engine-address" "engine-service" "worker-address" "status-address" "node-rank" "master-addr" "selector" -}}
{{- range $service := list "api" "engine" "worker" "scaler" -}}
{{- range $given, $_ := include "octavo.flags" (list $ $service) | fromJson -}}
{{- $flag := splitList "." $given | first -}}
{{- if hasKey $values $flag -}}
{{- fail (printf "%s.flags.%s is the chart's to set: use the value %s" $service $flag (get $values $flag)) -}}
{{- else if has $flag $wiring -}}
{{- fail (printf "%s.flags.%s is the chart's to set: it links the services" $service $flag) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- include "octavo.checkAccess" . -}}
