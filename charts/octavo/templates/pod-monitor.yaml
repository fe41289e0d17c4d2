{{- with .Values.podMonitor }}{{ if .enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- $metadata := include "octavo.metadata" (list $ "metrics") | fromYaml }}
  {{- merge $metadata (dict "labels" (.labels | default dict)) | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "octavo.releaseLabels" $ | nindent 6 }}
  podMetricsEndpoints:
    {{- if not (include "octavo.apiHasTLS" $) }}
    - {port: http, interval: {{ quote .interval }}}
    {{- end }}
    - {port: metrics, interval: {{ quote .interval }}}
{{- end }}{{ end }}
