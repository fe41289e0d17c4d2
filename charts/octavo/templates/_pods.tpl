{{/* What the pods of all services have in common. Each template takes the context and a service. */}}

{{- define "octavo.podLabels" -}}
{{- $own := (get (first .).Values (last .)).podLabels | default dict -}}
{{- $protocol := dict "octavo/protocol" (include "octavo.protocol" (first .)) -}}
{{- merge (include "octavo.selector" . | fromYaml) $protocol $own | toYaml -}}
{{- end }}

{{- define "octavo.podAnnotations" -}}
{{- $port := and (eq (last .) "api") (not (include "octavo.apiHasStatusPort" (first .))) | ternary "8000" "9090" -}}
{{- /* A Prometheus that obeyed both these and the PodMonitor would count everything twice. */ -}}
{{- $scrape := not (first .).Values.podMonitor.enabled | toString -}}
{{- $own := (get (first .).Values (last .)).podAnnotations | default dict -}}
{{- $ours := dict "prometheus.io/scrape" $scrape "prometheus.io/port" $port -}}
{{- /* Nothing in these need outlive its node. Unmarked, they would keep the Cluster Autoscaler from removing it. */ -}}
{{- $scratch := eq (last .) "worker" | ternary "tmp,cache,shm,model" (eq (last .) "api" | ternary "tmp,model" "tmp") -}}
{{- $_ := set $ours "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes" $scratch -}}
{{- mergeOverwrite $ours $own | toYaml -}}
{{- end }}

{{- define "octavo.podBasics" -}}
enableServiceLinks: false
{{- /* As process 1, a service would ignore a SIGTERM that came before its handler, and wait out the grace period. */}}
shareProcessNamespace: true
securityContext:
  {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Also takes the service's default placement, which its own values replace key by key. Tolerations add up. */}}
{{- define "octavo.placement" -}}
{{- $own := get (first .).Values (index . 1) }}{{ $default := last . -}}
{{- $affinity := $default.affinity | default dict -}}
{{- range $kind, $terms := $own.affinity }}{{ $_ := set $affinity $kind $terms }}{{ end -}}
{{- $placement := dict
  "affinity" $affinity
  "tolerations" (concat ($default.tolerations | default list) ($own.tolerations | default list) | uniq)
  "topologySpreadConstraints" ($own.topologySpreadConstraints | default $default.topologySpreadConstraints)
  "nodeSelector" $own.nodeSelector
  "priorityClassName" $own.priorityClassName
  "runtimeClassName" $own.runtimeClassName -}}
{{- range $key, $value := $placement }}
{{- if $value }}
{{ dict $key $value | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{- define "octavo.workerTolerations" -}}
{{- $gpu := dict "key" .Values.worker.gpuResource "operator" "Exists" "effect" "NoSchedule" -}}
{{- $default := eq .Values.device "cuda" | ternary (list $gpu) list -}}
{{- dict "tolerations" (concat $default (.Values.worker.tolerations | default list)) | toYaml -}}
{{- end }}

{{- define "octavo.containerBasics" -}}
{{- $root := first . -}}
{{- $restricted := dict "allowPrivilegeEscalation" false "readOnlyRootFilesystem" true "capabilities" (dict "drop" (list "ALL")) -}}
image: {{ include "octavo.image" . }}
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  {{- mergeOverwrite $restricted ((get $root.Values (last .)).securityContext | default dict) | toYaml | nindent 2 }}
{{- end }}

{{/* Also takes the handlers of the start-up, liveness and readiness probes. */}}
{{- define "octavo.probes" -}}
{{- $own := get (first .).Values (index . 1) -}}
startupProbe:
  {{ index . 2 }}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: {{ div (add1 $own.startupTimeoutSeconds) 2 }}
livenessProbe:
  {{ index . 3 }}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 3
readinessProbe:
  {{ index . 4 }}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 2
{{- end }}

{{/* Takes a variable's name, a Secret's name and its key. */}}
{{- define "octavo.secretVariable" -}}
- name: {{ index . 0 }}
  valueFrom:
    secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ index . 2 | quote }}}
{{- end }}

{{- define "octavo.linkSecretVariable" -}}
{{ include "octavo.secretVariable" (list "OCTAVO_LINK_SECRET" (include "octavo.linkSecret" .) .Values.secrets.link.key) }}
{{- end }}

{{/* Empty for a service that downloads nothing. A gateway's flags may name other repositories than the model's. */}}
{{- define "octavo.usesHub" -}}
{{- $model := (first .).Values.model }}{{ $flags := include "octavo.flags" . | fromJson -}}
{{- $isMounted := or $model.persistentVolumeClaim $model.hostPath -}}
{{- if has (last .) (list "api" "worker") -}}
{{- if or (not $isMounted) ((first .).Values.lora).modules (hasKey $flags "tokenizer") (hasKey $flags "generation-config") }}true{{ end -}}
{{- end -}}
{{- end }}

{{- define "octavo.env" -}}
{{- $root := first . }}{{ $service := last . }}{{ $secrets := $root.Values.secrets -}}
- name: OCTAVO_TERMINATION_LOG
  value: /dev/termination-log
{{- if ne $service "scaler" }}
{{ include "octavo.linkSecretVariable" $root }}
{{- end }}
{{- if and (eq $service "api") $secrets.apiKey.name }}
{{ include "octavo.secretVariable" (list "OCTAVO_API_KEY" $secrets.apiKey.name $secrets.apiKey.key) }}
{{- end }}
{{- /* An upgrade with --reuse-values has no default for a value that its release lacked. */}}
{{- $tenants := $secrets.tenants | default dict }}
{{- if and (eq $service "api") $tenants.name }}
{{ include "octavo.secretVariable" (list "OCTAVO_TENANTS" $tenants.name ($tenants.key | default "tenants")) }}
{{- end }}
{{- if and (eq $service "api") ($secrets.adminKey).name }}
{{ include "octavo.secretVariable" (list "OCTAVO_ADMIN_KEY" $secrets.adminKey.name ($secrets.adminKey.key | default "admin-key")) }}
{{- end }}
{{- if and (include "octavo.usesHub" .) $secrets.hubToken.name }}
{{ include "octavo.secretVariable" (list "HF_TOKEN" $secrets.hubToken.name $secrets.hubToken.key) }}
{{- end }}
{{- if has $service (list "engine" "worker") }}
- name: POD_INDEX
  valueFrom:
    fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
{{- end }}
{{- with (get $root.Values $service).env }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "octavo.volumeMounts" -}}
{{- $model := (first .).Values.model -}}
- {name: tmp, mountPath: /tmp}
{{- if and (has (last .) (list "api" "worker")) (or $model.persistentVolumeClaim $model.hostPath) }}
- {name: model, mountPath: /model, readOnly: true{{ with $model.subPath }}, subPath: {{ quote . }}{{ end }}}
{{- end }}
{{- if and (has (last .) (list "api" "worker")) ((first .).Values.lora).persistentVolumeClaim }}
- {name: adapters, mountPath: /adapters, readOnly: true}
{{- end }}
{{- with and (has (last .) (list "api" "worker")) (include "octavo.trainerDir" (first .)) }}
- {name: checkpoints, mountPath: {{ quote . }}, readOnly: true}
{{- end }}
{{- range $name, $_ := include "octavo.tlsVolumes" . | fromJson }}
- {name: tls-{{ $name }}, mountPath: /tls/{{ $name }}, readOnly: true}
{{- end }}
{{- with (get (first .).Values (last .)).volumeMounts }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "octavo.volumes" -}}
{{- $model := (first .).Values.model -}}
- {name: tmp, emptyDir: {}}
{{- if has (last .) (list "api" "worker") }}
{{- with $model.persistentVolumeClaim }}
- {name: model, persistentVolumeClaim: {claimName: {{ quote . }}, readOnly: true}}
{{- end }}
{{- with ((first .).Values.lora).persistentVolumeClaim }}
- {name: adapters, persistentVolumeClaim: {claimName: {{ quote . }}, readOnly: true}}
{{- end }}
{{- if include "octavo.trainerDir" (first .) }}
- {name: checkpoints, persistentVolumeClaim: {claimName: {{ quote (first .).Values.trainer.persistentVolumeClaim }}, readOnly: true}}
{{- end }}
{{- with $model.hostPath }}
- {name: model, hostPath: {path: {{ quote . }}, type: Directory}}
{{- end }}
{{- end }}
{{- range $name, $volume := include "octavo.tlsVolumes" . | fromJson }}
- name: tls-{{ $name }}
  {{- if $volume.secret }}
  secret:
    secretName: {{ quote $volume.secret }}
    items:
      {{- range get $volume "keys" }}
      - {key: {{ . }}, path: {{ . }}}
      {{- end }}
  {{- else }}
  emptyDir: {medium: Memory}
  {{- end }}
{{- end }}
{{- with (get (first .).Values (last .)).volumes }}
{{ toYaml . }}
{{- end }}
{{- end }}
