{{- /* Gateways follow this file as it changes, so no model is named in their pods. */ -}}
{{- $entries := list }}{{ range include "octavo.models" . | fromJsonArray }}{{ $entries = append $entries .gatewayFlags }}{{ end -}}
{{- $files := dict -}}
{{- if include "octavo.isHandover" . -}}
{{- /* The old gateways go on using the old replicas, so they keep the file of their protocol as it is. */ -}}
{{- $files = (lookup "v1" "ConfigMap" .Release.Namespace (include "octavo.objectName" (list . "models"))).data | default dict -}}
{{- end -}}
{{- $_ := set $files (include "octavo.modelsFile" .) (dict "models" $entries "aliases" (.Values.aliases | default dict) | toPrettyJson) -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "octavo.metadata" (list . "models") | nindent 2 }}
data:
  {{- toYaml $files | nindent 2 }}
