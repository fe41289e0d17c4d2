{{- /* It has no client certificate to offer. */}}
{{- if not ((.Values.tls).api).clientCASecretName }}
apiVersion: v1
kind: Pod
metadata:
  {{- include "octavo.metadata" (list . "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    {{- /* helm uninstall does not remove hooks. A pod that failed stays, for its log. */}}
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  {{- include "octavo.podBasics" . | nindent 2 }}
  {{- with pick .Values.api "nodeSelector" "tolerations" }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  containers:
    - name: test
      {{- include "octavo.containerBasics" (list . "api") | nindent 6 }}
      command:
        - python
        - -c
        - |
          import json, os, sys, requests
          keys = dict.fromkeys(os.environ.get("KEYS", "").split())  # each with its models, if it is limited to some
          for tenant in json.loads(os.environ.get("TENANTS", "{}")).values():
              own = tenant["api_key"] if isinstance(tenant["api_key"], list) else [tenant["api_key"]]
              keys[own[0]] = tenant.get("models")

          def works(model):
              usable = [key for key, models in keys.items() if models is None or model in models]
              if keys and not usable:
                  print(model, "is left out, since no key names it")
                  return True
              # A model either generates or scores, and answers the other with a 400.
              for route, body in (
                  ("completions", {"prompt": "The capital of France is", "max_tokens": 8, "ignore_eos": True}),
                  ("score", {"text_1": "The capital of France", "text_2": "Paris"}),
              ):
                  reply = requests.post(
                      f"{sys.argv[1]}/v1/{route}",
                      json=body | {"model": model},
                      headers={"Authorization": f"Bearer {usable[0]}"} if usable else {},
                      timeout=240,
                      verify=False,  # the certificate need not have the Service's name
                  )
                  print(model, reply.status_code, reply.text)
                  if reply.status_code != 400:
                      break
              return reply.ok and (route == "score" or reply.json()["usage"]["completion_tokens"] == 8)

          sys.exit(not all([works(model) for model in sys.argv[2:]]))
      args:
        - http{{ if include "octavo.apiHasTLS" . }}s{{ end }}://{{ include "octavo.name" . }}-api:{{ .Values.service.port }}
        {{- range include "octavo.models" . | fromJsonArray }}
        - {{ .name | replace "$" "$$" | quote }}
        {{- end }}
      {{- $key := .Values.secrets.apiKey }}{{ $tenants := .Values.secrets.tenants | default dict }}
      {{- if $key.name }}
      env:
        {{- include "octavo.secretVariable" (list "KEYS" $key.name $key.key) | nindent 8 }}
      {{- else if $tenants.name }}
      env:
        {{- include "octavo.secretVariable" (list "TENANTS" $tenants.name ($tenants.key | default "tenants")) | nindent 8 }}
      {{- end }}
      resources:
        requests: {cpu: 10m, memory: 64Mi}
        limits: {memory: 128Mi}
{{- end }}
