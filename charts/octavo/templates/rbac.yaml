{{- $name := include "octavo.name" . }}{{ $engines := list }}{{ $scaled := list -}}
{{- range include "octavo.models" . | fromJsonArray -}}
{{- $engines = append $engines .engines -}}
{{- $scaled = append $scaled .workers -}}
{{- if .scalerWakes }}{{ $scaled = append $scaled .engines }}{{ end -}}
{{- end -}}
{{- range $service := list "api" "scaler" }}
{{- $metadata := include "octavo.metadata" (list $ $service) }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- $metadata | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- $metadata | nindent 2 }}
rules:
  {{- if eq $service "api" }}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ include "octavo.objectName" (list $ "models") }}], verbs: [list, watch]}
  {{- else }}
  - {apiGroups: [apps], resources: [statefulsets, deployments], verbs: [list, watch]}
  - {apiGroups: [apps], resources: [statefulsets/scale], resourceNames: {{ toJson $scaled }}, verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, delete]}
  {{- if include "octavo.isHandover" $ }}
  - {apiGroups: [apps], resources: [deployments], resourceNames: [{{ $name }}-api], verbs: [patch]}
  - {apiGroups: [apps], resources: [statefulsets], resourceNames: {{ toJson $engines }}, verbs: [patch]}
  {{- end }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-{{ $service }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-{{ $service }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
