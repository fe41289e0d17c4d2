{{- $scaler := list . "scaler" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "octavo.metadata" $scaler | nindent 2 }}
spec:
  {{- /* The scaler holds no state, so two may overlap in an upgrade: they come to the same decisions. */}}
  replicas: 1
  {{- if include "octavo.isHandover" . }}
  {{- /* The new one is unready until the handover ends, which makes Helm wait. The old one must not stay that long. */}}
  strategy:
    rollingUpdate: {maxUnavailable: 1}
  {{- include "octavo.noDeadline" . | nindent 2 }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "octavo.selector" $scaler | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "octavo.podLabels" $scaler | nindent 8 }}
      annotations:
        {{- include "octavo.podAnnotations" $scaler | nindent 8 }}
    spec:
      serviceAccountName: {{ include "octavo.name" . }}-scaler
      {{- include "octavo.podBasics" . | nindent 6 }}
      {{- with include "octavo.placement" (append $scaler dict) | trim }}
      {{- nindent 6 . }}
      {{- end }}
      containers:
        - name: scaler
          {{- include "octavo.containerBasics" $scaler | nindent 10 }}
          {{- $selector := printf "app.kubernetes.io/name=octavo,app.kubernetes.io/instance=%s" .Release.Name }}
          {{- $flags := dict "selector" $selector "status-address" "0.0.0.0:9090" }}
          args:
            {{- include "octavo.args" (append $scaler $flags) | nindent 12 }}
          env:
            {{- include "octavo.env" $scaler | nindent 12 }}
          ports:
            - {name: metrics, containerPort: 9090}
          {{- $live := "httpGet: {path: /livez, port: metrics}" }}
          {{- include "octavo.probes" (list . "scaler" $live $live "httpGet: {path: /readyz, port: metrics}") | nindent 10 }}
          resources:
            {{- toYaml (.Values.scaler.resources | default dict) | nindent 12 }}
          volumeMounts:
            {{- include "octavo.volumeMounts" $scaler | nindent 12 }}
      volumes:
        {{- include "octavo.volumes" $scaler | nindent 8 }}
