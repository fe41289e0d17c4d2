{{/* An upgrade with --reuse-values has no defaults for the values that its release lacked, hence the parentheses. */}}

{{/* Empty if the engines have no TLS port. */}}
{{- define "octavo.linkMode" -}}
{{- ((.Values.tls).link).mode | default "enabled" | trimPrefix "disabled" -}}
{{- end }}

{{/* Empty if the gateways serve plain HTTP. Else their probes and metrics are on the status port. */}}
{{- define "octavo.apiHasTLS" -}}
{{- ((.Values.tls).api).secretName | default "" -}}
{{- end }}

{{/* A service's TLS files by volume name, as JSON. Each is mounted at /tls/NAME with only those keys of its Secret. */}}
{{- define "octavo.tlsVolumes" -}}
{{- $root := first . }}{{ $service := last . }}{{ $mode := include "octavo.linkMode" $root -}}
{{- $volumes := dict }}{{ $pair := list "tls.crt" "tls.key" }}{{ $authority := list "ca.crt" -}}
{{- $linkSecret := (($root.Values.tls).link).secretName -}}
{{- if and (eq $service "engine") $mode -}}
{{- $_ := set $volumes "link" (dict "secret" $linkSecret "keys" $pair) -}}
{{- else if eq $service "api" -}}
{{- if has $mode (list "enabled" "required") -}}
{{- $_ := set $volumes "link" (dict "secret" $linkSecret "keys" $authority) -}}
{{- end -}}
{{- with (($root.Values.tls).api).secretName }}{{ $_ := set $volumes "api" (dict "secret" . "keys" $pair) }}{{ end -}}
{{- with (($root.Values.tls).api).clientCASecretName }}{{ $_ := set $volumes "clients" (dict "secret" . "keys" $authority) }}{{ end -}}
{{- end -}}
{{- toJson $volumes -}}
{{- end }}

{{/* Derives the link's certificates in a gateway's or an engine's pod, unless a Secret has them. All models share one name. */}}
{{- define "octavo.linkInitContainers" -}}
{{- $root := first . }}{{ $link := (include "octavo.tlsVolumes" . | fromJson).link -}}
{{- if and $link (not $link.secret) -}}
initContainers:
  - name: link-certificate
    {{- include "octavo.containerBasics" . | nindent 4 }}
    command:
      {{- list "python" "-c" ($root.Files.Get "files/link_certificate.py") | toYaml | nindent 6 }}
    args: [/tls/link{{ if eq (last .) "engine" }}, {{ include "octavo.name" $root }}-engine{{ end }}]
    env:
      {{- include "octavo.linkSecretVariable" $root | nindent 6 }}
    resources:
      {{- toYaml ((get $root.Values (last .)).resources | default dict) | nindent 6 }}
    volumeMounts:
      - {name: tls-link, mountPath: /tls/link}
{{- end -}}
{{- end }}

{{/* The flags that name the TLS files. */}}
{{- define "octavo.tlsFlags" -}}
{{- $root := first . }}{{ $volumes := include "octavo.tlsVolumes" . | fromJson -}}
{{- if and $volumes.link (eq (last .) "engine") }}
engine-tls-address: 0.0.0.0:8003
link-certfile: /tls/link/tls.crt
link-keyfile: /tls/link/tls.key
{{- if eq (include "octavo.linkMode" $root) "required" }}
require-link-tls: true
{{- end }}
{{- else if $volumes.link }}
link-ca-certs: /tls/link/ca.crt
link-server-name: {{ include "octavo.name" $root }}-engine
{{- end }}
{{- if $volumes.api }}
ssl-certfile: /tls/api/tls.crt
ssl-keyfile: /tls/api/tls.key
{{- end }}
{{- if $volumes.clients }}
ssl-ca-certs: /tls/clients/ca.crt
ssl-cert-reqs: 2
{{- end }}
{{- end }}
