{{- if (.Values.networkPolicy).enabled -}}
{{- include "octavo.networkPolicies" (list . (list "api" "scaler")) }}
{{- include "octavo.forEachModel" (list . "octavo.replicasPolicies") }}
{{- end }}

{{- define "octavo.replicasPolicies" -}}
{{- include "octavo.networkPolicies" (list . (list "engine" "worker")) }}
{{- end }}

{{- /* Takes the context, and the services to guard. */}}
{{- define "octavo.networkPolicies" -}}
{{- $root := first . }}{{ $peers := dict -}}
{{- range $service := list "api" "engine" "worker" "scaler" "test" -}}
{{- $labels := include "octavo.selector" (list $root $service) | fromYaml -}}
{{- $_ := set $peers $service (list (dict "podSelector" (dict "matchLabels" $labels))) -}}
{{- end -}}
{{- range $service := last . }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "octavo.metadata" (list $root $service) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "octavo.selector" (list $root $service) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- $policy := $root.Values.networkPolicy }}
    {{- if eq $service "api" }}
    - ports: [{port: 8000}]
      {{- with $policy.apiFrom }}
      from:
        {{- concat . $policy.metricsFrom $peers.test | toYaml | nindent 8 }}
      {{- end }}
    {{- /* Without TLS, Prometheus scrapes the API's port, and only the scaler needs this one. */}}
    - ports: [{port: 9090}]
      {{- if or $policy.metricsFrom (not (include "octavo.apiHasTLS" $root)) }}
      from:
        {{- concat ($policy.metricsFrom | default list) $peers.scaler | toYaml | nindent 8 }}
      {{- end }}
    {{- else }}
    - ports: [{port: 9090}]
      {{- with $policy.metricsFrom }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- end }}
    {{- if eq $service "engine" }}
    - ports: [{port: 8001}{{ if include "octavo.linkMode" $root }}, {port: 8003}{{ end }}]
      from:
        {{- toYaml $peers.api | nindent 8 }}
    {{- else if eq $service "worker" }}
    - ports: [{port: 8002}]
      from:
        {{- toYaml $peers.engine | nindent 8 }}
    {{- /* torch.distributed picks its own ports, and has no authentication. */}}
    - from:
        {{- toYaml $peers.worker | nindent 8 }}
    {{- end }}
{{- end }}
{{- end }}
