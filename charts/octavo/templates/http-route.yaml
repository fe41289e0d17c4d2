{{- with .Values.httpRoute }}{{ if .enabled -}}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "octavo.metadata" (list $ "api") | nindent 2 }}
  {{- with .annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  parentRefs:
    {{- toYaml .parentRefs | nindent 4 }}
  {{- with .hostnames }}
  hostnames:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  rules:
    {{- $route := . }}
    {{- /* Before 1.2, the Gateway API allows a rule 8 matches. */}}
    {{- range include "octavo.publicPaths" $ | splitList " " | chunk 8 }}
    - matches:
        {{- range . }}
        - path: {type: {{ eq . "/v1" | ternary "PathPrefix" "Exact" }}, value: {{ include "octavo.rootPath" $ }}{{ . }}}
        {{- end }}
      {{- /* Zero is no limit. Some controllers would else cut a stream after 15 s. */}}
      timeouts: {request: 0s, backendRequest: 0s}
      backendRefs:
        - {name: {{ include "octavo.name" $ }}-api, port: {{ $.Values.service.port }}, weight: {{ dig "weight" 100 $route | int }}}
        {{- range $route.otherReleases }}
        {{- $other := include "octavo.name" (dict "Release" (dict "Name" .release)) }}
        - {name: {{ $other }}-api, port: {{ .port | default $.Values.service.port }}, weight: {{ int .weight }}}
        {{- end }}
    {{- end }}
{{- end }}{{ end }}
