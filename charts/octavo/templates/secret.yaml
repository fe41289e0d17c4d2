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
