{{- $api := list . "api" }}{{ $name := include "octavo.name" . -}}
{{- $replicas := include "octavo.replicas" (list . "Deployment" "api" .Values.api.autoscaling.enabled .Values.api.replicas) -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "octavo.metadata" $api | nindent 2 }}
  {{- if $replicas }}
  annotations: {octavo/has-count: "true"}
  {{- end }}
spec:
  {{- with $replicas }}
  replicas: {{ . }}
  {{- end }}
  {{- if include "octavo.isHandover" . }}
  paused: true
  minReadySeconds: 1000000000
  {{- include "octavo.noDeadline" . | nindent 2 }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  selector:
    matchLabels:
      {{- include "octavo.selector" $api | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "octavo.podLabels" $api | nindent 8 }}
      annotations:
        {{- include "octavo.podAnnotations" $api | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}-api
      terminationGracePeriodSeconds: {{ add .Values.api.preStopSeconds (include "octavo.graceSeconds" $api) }}
      {{- include "octavo.podBasics" . | nindent 6 }}
      {{- $spread := dict "maxSkew" 1 "topologyKey" "kubernetes.io/hostname" "whenUnsatisfiable" "ScheduleAnyway"
        "labelSelector" (dict "matchLabels" (include "octavo.selector" $api | fromYaml)) }}
      {{- include "octavo.placement" (append $api (dict "topologySpreadConstraints" (list $spread))) | trim | nindent 6 }}
      {{- with include "octavo.linkInitContainers" $api }}
      {{- nindent 6 . }}
      {{- end }}
      containers:
        - name: api
          {{- include "octavo.containerBasics" $api | nindent 10 }}
          {{- $flags := dict "host" "0.0.0.0" "port" 8000 "status-address" "0.0.0.0:9090"
            "models-file" (printf "configmap:%s/%s" (include "octavo.objectName" (list . "models")) (include "octavo.modelsFile" .)) }}
          {{- $flags = merge $flags (include "octavo.tlsFlags" $api | fromYaml) }}
          {{- $isSecure := hasKey $flags "ssl-certfile" }}
          {{- if (.Values.trainer).enabled }}{{ $_ := set $flags "enable-trainer-routes" true }}{{ end }}
          {{- with include "octavo.trainerDir" . }}{{ $_ := set $flags "trainer-dirs" . }}{{ end }}
          {{- if not (contains "OCTAVO_HOLD_TIMEOUT" (toJson .Values.api.env)) }}
          {{- /* A lone replica's upgrade takes a model load. OpenAI's and Anthropic's clients wait this long. */}}
          {{- $_ := set $flags "hold-timeout" 600 }}
          {{- end }}
          args:
            {{- include "octavo.args" (append $api $flags) | nindent 12 }}
          env:
            {{- include "octavo.env" $api | nindent 12 }}
          ports:
            - {name: http, containerPort: 8000}
            {{- /* The PodMonitor scrapes every port named metrics. */}}
            - {name: {{ ternary "metrics" "status" $isSecure }}, containerPort: 9090}
          {{- $probed := ternary "metrics" "http" $isSecure }}{{ $live := printf "httpGet: {path: /livez, port: %s}" $probed }}
          {{- include "octavo.probes" (list . "api" $live $live (printf "httpGet: {path: /readyz, port: %s}" $probed)) | nindent 10 }}
          {{- with .Values.api.preStopSeconds }}
          lifecycle:
            preStop:
              sleep: {seconds: {{ int . }}}
          {{- end }}
          resources:
            {{- toYaml (.Values.api.resources | default dict) | nindent 12 }}
          volumeMounts:
            {{- include "octavo.volumeMounts" $api | nindent 12 }}
      volumes:
        {{- include "octavo.volumes" $api | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "octavo.metadata" $api | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "octavo.selector" $api | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http{{ if include "octavo.apiHasTLS" . }}, appProtocol: https{{ end }}}
