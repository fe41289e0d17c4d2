{{- if not .Values.secrets.link.name -}}
{{- $key := .Values.secrets.link.key -}}
{{- $live := lookup "v1" "Secret" .Release.Namespace (include "octavo.linkSecret" .) -}}
apiVersion: v1
kind: Secret
metadata:
  {{- include "octavo.metadata" (list . "link") | nindent 2 }}
data:
  {{ quote $key }}: {{ dig "data" $key (randAlphaNum 48 | b64enc) $live | quote }}
{{- end }}
{{- $generated := include "octavo.linkTLSSecret" . }}
{{- if and $generated (include "octavo.linkMode" .) (not ((.Values.tls).link).secretName) }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "octavo.metadata" (list . "link-tls") | nindent 2 }}
type: kubernetes.io/tls
data:
  {{- (lookup "v1" "Secret" .Release.Namespace $generated).data | toYaml | nindent 2 }}
{{- end }}
