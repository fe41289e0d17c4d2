{{- include "octavo.forEachModel" (list . "octavo.workers") }}

{{- define "octavo.workers" -}}
{{- $worker := list . "worker" -}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "octavo.metadata" $worker | nindent 2 }}
  annotations:
    octavo/nodes-per-replica: {{ .Values.nodesPerReplica | quote }}
spec:
  {{- /* The scaler sets the count and replaces outdated pods. No pod of a group is ready until all of them run. */}}
  serviceName: {{ include "octavo.objectName" $worker }}
  podManagementPolicy: Parallel
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels:
      {{- include "octavo.selector" $worker | nindent 6 }}
  template:
    {{- include "octavo.workerPod" . | nindent 4 }}
  {{- with .Values.worker.cache }}
  {{- if .size }}
  persistentVolumeClaimRetentionPolicy: {whenScaled: Retain, whenDeleted: Delete}
  volumeClaimTemplates:
    - metadata: {name: cache}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote .size }}}
  {{- end }}
  {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "octavo.metadata" $worker | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "octavo.selector" $worker | nindent 4 }}
  ports:
    - {name: steps, port: 8002, targetPort: steps}
{{- end }}

{{- define "octavo.workerPod" -}}
{{- $worker := list . "worker" }}{{ $own := .Values.worker }}{{ $name := include "octavo.objectName" $worker -}}
{{- $nodes := int .Values.nodesPerReplica -}}
metadata:
  labels:
    {{- include "octavo.podLabels" $worker | nindent 4 }}
  annotations:
    {{- include "octavo.podAnnotations" $worker | nindent 4 }}
spec:
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: {{ include "octavo.graceSeconds" $worker }}
  {{- include "octavo.podBasics" . | nindent 2 }}
  {{- with include "octavo.placement" (append $worker (include "octavo.workerTolerations" . | fromYaml)) | trim }}
  {{- nindent 2 . }}
  {{- end }}
  containers:
    - name: worker
      {{- include "octavo.containerBasics" $worker | nindent 6 }}
      {{- if gt $nodes 1 }}
      {{- /* A group's first pod binds its own address, since DNS may still give its predecessor's. */}}
      command:
        - sh
        - -c
        - |
          rank=$$((POD_INDEX % {{ $nodes }}))
          master={{ $name }}-$$((POD_INDEX - rank)).{{ $name }}
          [ "$rank" != 0 ] || master=$POD_IP
          exec octavo worker --node-rank="$rank" --master-addr="$master" "$@"
        - sh
      {{- end }}
      {{- $flags := dict "worker-address" "0.0.0.0:8002" "status-address" "0.0.0.0:9090" "device" .Values.device
        "tensor-parallel-size" .Values.tensorParallelSize "nnodes" $nodes }}
      {{- /* Nodes may differ in it, and a stream cannot move between two that do. */}}
      {{- if and (ne .Values.device "cuda") (not (contains "OCTAVO_CPU_BFLOAT16" (toJson $own.env))) }}
      {{- $_ := set $flags "cpu-bfloat16" false }}
      {{- end }}
      args:
        {{- include "octavo.args" (append $worker (merge $flags (include "octavo.modelFlags" $worker | fromYaml))) | nindent 8 }}
      env:
        - name: POD_IP
          valueFrom:
            fieldRef: {fieldPath: status.podIP}
        - {name: XDG_CACHE_HOME, value: /cache}
        - {name: TRITON_CACHE_DIR, value: /cache/triton}
        {{- include "octavo.env" $worker | nindent 8 }}
      ports:
        - {name: steps, containerPort: 8002}
        - {name: metrics, containerPort: 9090}
      {{- $ready := "httpGet: {path: /readyz, port: metrics}" }}
      {{- include "octavo.probes" (list . "worker" $ready "httpGet: {path: /livez, port: metrics}" $ready) | nindent 6 }}
      {{- $resources := deepCopy ($own.resources | default dict) }}
      {{- if eq .Values.device "cuda" }}
      {{- $gpus := dict $own.gpuResource (div .Values.tensorParallelSize $nodes) }}
      {{- $resources = merge $resources (dict "requests" $gpus "limits" $gpus) }}
      {{- end }}
      resources:
        {{- toYaml $resources | nindent 8 }}
      volumeMounts:
        - {name: cache, mountPath: /cache}
        - {name: shm, mountPath: /dev/shm}
        {{- include "octavo.volumeMounts" $worker | nindent 8 }}
  volumes:
    {{- if $own.cache.persistentVolumeClaim }}
    - {name: cache, persistentVolumeClaim: {claimName: {{ quote $own.cache.persistentVolumeClaim }}}}
    {{- else if $own.cache.hostPath }}
    - {name: cache, hostPath: {path: {{ quote $own.cache.hostPath }}, type: Directory}}
    {{- else if not $own.cache.size }}
    - {name: cache, emptyDir: {}}
    {{- end }}
    - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ quote $own.shmSize }}}}
    {{- include "octavo.volumes" $worker | nindent 4 }}
{{- end }}
