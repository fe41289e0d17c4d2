{{/*
The paths that an Ingress or an HTTPRoute publishes: /v1 as a prefix, and the others exactly.
Not "/", since the gateway's port also has /metrics, which no key guards.
*/}}
{{- define "octavo.publicPaths" -}}
/v1 /tokenize /detokenize /health /ping /version /rerank /v2/rerank /score /inference/v1/generate
{{- end }}

{{/* Takes a gateway's container. Empty if it serves anyone. A gateway does not start if its variable for keys is blank. */}}
{{- define "octavo.authenticates" -}}
{{- range .env -}}
{{- $isOptional := regexMatch `"optional":true` (toJson .valueFrom) -}}
{{- if and (has .name (list "OCTAVO_API_KEY" "OCTAVO_TENANTS" "VLLM_API_KEY")) (not $isOptional) }}true{{ end -}}
{{- end -}}
{{- if has "--ssl-cert-reqs=2" .args }}true{{ end -}}
{{- end }}

{{/* Fails if the values publish gateways that serve anyone, unless they say that this is meant. */}}
{{- define "octavo.checkAccess" -}}
{{- $v := .Values }}{{ $api := list . "api" }}{{ $ways := list -}}
{{- if $v.ingress.enabled }}{{ $ways = append $ways "ingress.enabled" }}{{ end -}}
{{- if ($v.httpRoute).enabled }}{{ $ways = append $ways "httpRoute.enabled" }}{{ end -}}
{{- if has $v.service.type (list "NodePort" "LoadBalancer") }}{{ $ways = append $ways (printf "service.type=%s" $v.service.type) }}{{ end -}}
{{- $remedy := "secrets.apiKey.name, secrets.tenants.name or tls.api.clientCASecretName" -}}
{{- $waiver := "or set api.allowUnauthenticated=true if the API is meant to be open" -}}
{{- if and $ways (not $v.api.allowUnauthenticated) -}}
{{- $args := include "octavo.args" (append $api (include "octavo.tlsFlags" $api | fromYaml)) | fromYamlArray -}}
{{- if not (include "octavo.authenticates" (dict "args" $args "env" (include "octavo.env" $api | fromYamlArray))) -}}
{{- fail (printf "%s would publish the API with no key: set %s, %s" (join " and " $ways) $remedy $waiver) -}}
{{- end -}}
{{- range and ($v.httpRoute).enabled $v.httpRoute.otherReleases | default list -}}
{{- $name := printf "%s-api" (include "octavo.name" (dict "Release" (dict "Name" .release))) -}}
{{- $live := lookup "apps/v1" "Deployment" $.Release.Namespace $name -}}
{{- if and $live (not (include "octavo.authenticates" (first $live.spec.template.spec.containers))) -}}
{{- fail (printf "httpRoute.otherReleases would publish the release %s with no key: set its %s, %s" .release $remedy $waiver) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end }}
