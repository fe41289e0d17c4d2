{{- include "octavo.forEachModel" (list . "octavo.engines") }}

{{- define "octavo.engines" -}}
{{- $engine := list . "engine" }}{{ $workers := include "octavo.objectName" (list . "worker") -}}
{{- $replicas := include "octavo.replicas" (list . "StatefulSet" "engine" (include "octavo.isAutoscaled" .) .Values.replicas) -}}
{{- $handover := include "octavo.handover" . -}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "octavo.metadata" $engine | nindent 2 }}
  annotations:
    {{- /* For the scaler. They are not its flags, so that it needs no restart for a new model. */}}
    octavo/model-name: {{ include "octavo.servedName" . | quote }}
    {{- if include "octavo.scalerWakes" . }}
    octavo/wake-replicas: {{ ternary .Values.autoscaling.minReplicas (max .Values.replicas 1) .Values.autoscaling.enabled | int | quote }}
    {{- if (.Values.scaleToZero).enabled }}
    octavo/scale-to-zero-after: {{ include "octavo.quietSeconds" . | quote }}
    {{- end }}
    {{- end }}
    {{- if $replicas }}
    octavo/has-count: "true"
    {{- end }}
    {{- if $handover }}
    octavo/handover: {{ include "octavo.protocol" . | quote }}
    {{- end }}
spec:
  {{- with $replicas }}
  replicas: {{ . }}
  {{- end }}
  serviceName: {{ include "octavo.objectName" $engine }}
  podManagementPolicy: Parallel
  {{- with $handover }}
  updateStrategy:
    rollingUpdate: {partition: {{ . }}}
  {{- end }}
  # Gateways must have found one restarted engine before the next one goes.
  minReadySeconds: 5
  selector:
    matchLabels:
      {{- include "octavo.selector" $engine | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "octavo.podLabels" $engine | nindent 8 }}
      annotations:
        {{- include "octavo.podAnnotations" $engine | nindent 8 }}
        {{- /* Helm does not wait for an OnDelete StatefulSet. It waits for the engines, and they for their workers. */}}
        octavo/worker-checksum: {{ include "octavo.workerPod" . | fromYaml | toJson | sha256sum | trunc 16 | quote }}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ include "octavo.graceSeconds" $engine }}
      {{- include "octavo.podBasics" . | nindent 6 }}
      {{- include "octavo.placement" (append $engine (include "octavo.nearWorkers" . | fromYaml)) | trim | nindent 6 }}
      {{- with include "octavo.linkInitContainers" $engine }}
      {{- nindent 6 . }}
      {{- end }}
      containers:
        - name: engine
          {{- include "octavo.containerBasics" $engine | nindent 10 }}
          {{- /* Engine i talks to the first pod of group i. The kubelet reads $$ as $. */}}
          command:
            - sh
            - -c
            - exec octavo engine --worker-address={{ $workers }}-$$((POD_INDEX * {{ .Values.nodesPerReplica }})).{{ $workers }}:8002 "$@"
            - sh
          {{- $flags := dict "engine-address" "0.0.0.0:8001" "status-address" "0.0.0.0:9090" "served-model-name" (include "octavo.servedName" .) }}
          args:
            {{- include "octavo.args" (append $engine (merge $flags (include "octavo.tlsFlags" $engine | fromYaml))) | nindent 12 }}
          env:
            {{- include "octavo.env" $engine | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 9090}
            {{- if include "octavo.linkMode" . }}
            - {name: grpc-tls, containerPort: 8003}
            {{- end }}
          {{- $live := "grpc: {port: 8001, service: liveness}" }}
          {{- include "octavo.probes" (list . "engine" $live $live "grpc: {port: 8001, service: readiness}") | nindent 10 }}
          resources:
            {{- toYaml (.Values.engine.resources | default dict) | nindent 12 }}
          volumeMounts:
            {{- include "octavo.volumeMounts" $engine | nindent 12 }}
      volumes:
        {{- include "octavo.volumes" $engine | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "octavo.metadata" $engine | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "octavo.selector" $engine | nindent 4 }}
  ports:
    - {name: grpc, port: 8001, targetPort: grpc}
    {{- if include "octavo.linkMode" . }}
    - {name: grpc-tls, port: 8003, targetPort: grpc-tls}
    {{- end }}
{{- end }}

{{- /* Every step crosses this link. The scheduler weighs these terms for whichever of the two pods comes second. */}}
{{- define "octavo.nearWorkers" -}}
{{ include "octavo.workerTolerations" . }}
affinity:
  podAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      {{- range $topology := list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
      - weight: 100
        podAffinityTerm:
          topologyKey: {{ $topology }}
          labelSelector:
            matchLabels:
              {{- include "octavo.selector" (list $ "worker") | nindent 14 }}
          {{- if eq (int $.Values.nodesPerReplica) 1 }}
          matchLabelKeys: [apps.kubernetes.io/pod-index]
          {{- end }}
      {{- end }}
{{- end }}
