# Rendered from charts/octavo by `make manifests`. Patch it in kustomization.yaml; do not edit it.
---
# Source: octavo/templates/network-policies.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: octavo-api
  namespace: "octavo"
  labels:
    app.kubernetes.io/name: octavo
    app.kubernetes.io/instance: "octavo"
    app.kubernetes.io/component: api
    app.kubernetes.io/version: "0.3.0"
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: octavo
      app.kubernetes.io/instance: "octavo"
      app.kubernetes.io/component: api
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
    - ports: [{port: 9090}]
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/component: scaler
              app.kubernetes.io/instance: octavo
              app.kubernetes.io/name: octavo
---
# Source: octavo/templates/network-policies.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: octavo-scaler
  namespace: "octavo"
  labels:
    app.kubernetes.io/name: octavo
    app.kubernetes.io/instance: "octavo"
    app.kubernetes.io/component: scaler
    app.kubernetes.io/version: "0.3.0"
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: octavo
      app.kubernetes.io/instance: "octavo"
      app.kubernetes.io/component: scaler
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 9090}]
---
# Source: octavo/templates/network-policies.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: octavo-engine
  namespace: "octavo"
  labels:
    app.kubernetes.io/name: octavo
    app.kubernetes.io/instance: "octavo"
    app.kubernetes.io/component: engine
    app.kubernetes.io/version: "0.3.0"
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: octavo
      app.kubernetes.io/instance: "octavo"
      app.kubernetes.io/component: engine
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 9090}]
    - ports: [{port: 8001}, {port: 8003}]
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/component: api
              app.kubernetes.io/instance: octavo
              app.kubernetes.io/name: octavo
---
# Source: octavo/templates/network-policies.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: octavo-worker
  namespace: "octavo"
  labels:
    app.kubernetes.io/name: octavo
    app.kubernetes.io/instance: "octavo"
    app.kubernetes.io/component: worker
    app.kubernetes.io/version: "0.3.0"
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: octavo
      app.kubernetes.io/instance: "octavo"
      app.kubernetes.io/component: worker
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 9090}]
    - ports: [{port: 8002}]
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/component: engine
              app.kubernetes.io/instance: octavo
              app.kubernetes.io/name: octavo
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/component: worker
              app.kubernetes.io/instance: octavo
              app.kubernetes.io/name: octavo
---
# Source: octavo/templates/budgets.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: octavo-api
  namespace: "octavo"
  labels:
    app.kubernetes.io/name: octavo
    app.kubernetes.io/instance: "octavo"
    app.kubernetes.io/component: api
    app.kubernetes.io/version: "0.3.0"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: octavo
      app.kubernetes.io/instance: "octavo"
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: ["api"]}
---
# Source: octavo/templates/budgets.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: octavo-replicas
  namespace: "octavo"
  labels:
    app.kubernetes.io/name: octavo
    app.kubernetes.io/instance: "octavo"
    app.kubernetes.io/component: replicas
    app.kubernetes.io/version: "0.3.0"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: octavo
      app.kubernetes.io/instance: "octavo"
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: ["engine","worker"]}
---
# Source: octavo/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: octavo-api
  namespace: "octavo"
  labels:
    app.kubernetes.io/name: octavo
    app.kubernetes.io/instance: "octavo"
    app.kubernetes.io/component: api
    app.kubernetes.io/version: "0.3.0"
---
# Source: octavo/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: octavo-scaler
  namespace: "octavo"
  labels:
    app.kubernetes.io/name: octavo
    app.kubernetes.io/instance: "octavo"
    app.kubernetes.io/component: scaler
    app.kubernetes.io/version: "0.3.0"
---
# Source: octavo/templates/models-file.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: octavo-models
  namespace: "octavo"
  labels:
    app.kubernetes.io/name: octavo
    app.kubernetes.io/instance: "octavo"
    app.kubernetes.io/component: models
    app.kubernetes.io/version: "0.3.0"
data:
  protocol-4.json: |-
    {
      "aliases": {},
      "models": [
        {
          "engine-service": "octavo-engine",
          "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
          "served-model-name": "HuggingFaceTB/SmolLM2-135M-Instruct"
        }
      ]
    }
---
# Source: octavo/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: octavo-api
  namespace: "octavo"
  labels:
    app.kubernetes.io/name: octavo
    app.kubernetes.io/instance: "octavo"
    app.kubernetes.io/component: api
    app.kubernetes.io/version: "0.3.0"
rules:
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [octavo-models], verbs: [list, watch]}
---
# Source: octavo/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: octavo-scaler
  namespace: "octavo"
  labels:
    app.kubernetes.io/name: octavo
    app.kubernetes.io/instance: "octavo"
    app.kubernetes.io/component: scaler
    app.kubernetes.io/version: "0.3.0"
rules:
  - {apiGroups: [apps], resources: [statefulsets, deployments], verbs: [list, watch]}
  - {apiGroups: [apps], resources: [statefulsets/scale], resourceNames: ["octavo-worker"], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, delete]}
---
# Source: octavo/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: octavo-api
  namespace: "octavo"
  labels:
    app.kubernetes.io/name: octavo
    app.kubernetes.io/instance: "octavo"
    app.kubernetes.io/component: api
    app.kubernetes.io/version: "0.3.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: octavo-api}
subjects:
  - {kind: ServiceAccount, name: octavo-api, namespace: "octavo"}
---
# Source: octavo/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: octavo-scaler
  namespace: "octavo"
  labels:
    app.kubernetes.io/name: octavo
    app.kubernetes.io/instance: "octavo"
    app.kubernetes.io/component: scaler
    app.kubernetes.io/version: "0.3.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: octavo-scaler}
subjects:
  - {kind: ServiceAccount, name: octavo-scaler, namespace: "octavo"}
---
# Source: octavo/templates/api.yaml
apiVersion: v1
kind: Service
metadata:
  name: octavo-api
  namespace: "octavo"
  labels:
    app.kubernetes.io/name: octavo
    app.kubernetes.io/instance: "octavo"
    app.kubernetes.io/component: api
    app.kubernetes.io/version: "0.3.0"
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/name: octavo
    app.kubernetes.io/instance: "octavo"
    app.kubernetes.io/component: api
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# Source: octavo/templates/engine.yaml
apiVersion: v1
kind: Service
metadata:
  name: octavo-engine
  namespace: "octavo"
  labels:
    app.kubernetes.io/name: octavo
    app.kubernetes.io/instance: "octavo"
    app.kubernetes.io/component: engine
    app.kubernetes.io/version: "0.3.0"
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: octavo
    app.kubernetes.io/instance: "octavo"
    app.kubernetes.io/component: engine
  ports:
    - {name: grpc, port: 8001, targetPort: grpc}
    - {name: grpc-tls, port: 8003, targetPort: grpc-tls}
---
# Source: octavo/templates/worker.yaml
apiVersion: v1
kind: Service
metadata:
  name: octavo-worker
  namespace: "octavo"
  labels:
    app.kubernetes.io/name: octavo
    app.kubernetes.io/instance: "octavo"
    app.kubernetes.io/component: worker
    app.kubernetes.io/version: "0.3.0"
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: octavo
    app.kubernetes.io/instance: "octavo"
    app.kubernetes.io/component: worker
  ports:
    - {name: steps, port: 8002, targetPort: steps}
---
# Source: octavo/templates/api.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: octavo-api
  namespace: "octavo"
  labels:
    app.kubernetes.io/name: octavo
    app.kubernetes.io/instance: "octavo"
    app.kubernetes.io/component: api
    app.kubernetes.io/version: "0.3.0"
  annotations: {octavo/has-count: "true"}
spec:
  replicas: 1
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  selector:
    matchLabels:
      app.kubernetes.io/name: octavo
      app.kubernetes.io/instance: "octavo"
      app.kubernetes.io/component: api
  template:
    metadata:
      labels:
        app.kubernetes.io/component: api
        app.kubernetes.io/instance: octavo
        app.kubernetes.io/name: octavo
        octavo/protocol: "4"
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes: tmp
        prometheus.io/port: "8000"
        prometheus.io/scrape: "true"
    spec:
      serviceAccountName: octavo-api
      terminationGracePeriodSeconds: 315
      enableServiceLinks: false
      shareProcessNamespace: true
      securityContext:
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 10001
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
      - labelSelector:
          matchLabels:
            app.kubernetes.io/component: api
            app.kubernetes.io/instance: octavo
            app.kubernetes.io/name: octavo
        maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
      initContainers:
        - name: link-certificate
          image: "localhost/octavo-api:0.3.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
          command:
            - python
            - -c
            - |
              """Writes ca.crt, or an engine's tls.crt and tls.key, to a folder. Arguments: the folder, and for an engine its name.
              The authority's key is derived from the link secret, so all pods agree on it and no manifest holds it.
              The derivation may change only with the protocol, since old and new pods meet in any other upgrade.
              """
              import datetime
              import hashlib
              import os
              import sys
              from pathlib import Path
              from cryptography import x509
              from cryptography.hazmat.primitives import hashes
              from cryptography.hazmat.primitives.asymmetric import ec
              from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
              AUTHORITY = x509.Name.from_rfc4514_string("CN=octavo-link")
              # scrypt, since anyone who sees a certificate can test guesses of the secret against it.
              seed = hashlib.scrypt(os.environb[b"OCTAVO_LINK_SECRET"], salt=b"octavo link authority", n=1 << 14, r=8, p=1, dklen=31)
              authority_key = ec.derive_private_key(int.from_bytes(seed) + 1, ec.SECP256R1())
              def certificate(subject: x509.Name, key: ec.EllipticCurvePrivateKey, extension: x509.ExtensionType) -> bytes:
                  builder = x509.CertificateBuilder(
                      issuer_name=AUTHORITY,
                      subject_name=subject,
                      public_key=key.public_key(),
                      serial_number=x509.random_serial_number(),
                      not_valid_before=datetime.datetime(2000, 1, 1),
                      not_valid_after=datetime.datetime(9999, 12, 31, 23, 59, 59),  # RFC 5280's date for no expiry
                  )
                  signed = builder.add_extension(extension, critical=True).sign(authority_key, hashes.SHA256())
                  return signed.public_bytes(Encoding.PEM)
              folder = Path(sys.argv[1])
              if names := sys.argv[2:]:
                  key = ec.generate_private_key(ec.SECP256R1())
                  subject = x509.Name.from_rfc4514_string("CN=octavo-engine")
                  hosts = x509.SubjectAlternativeName(map(x509.DNSName, names))
                  (folder / "tls.crt").write_bytes(certificate(subject, key, hosts))
                  (folder / "tls.key").write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
              else:
                  is_authority = x509.BasicConstraints(ca=True, path_length=0)
                  (folder / "ca.crt").write_bytes(certificate(AUTHORITY, authority_key, is_authority))
          args: [/tls/link]
          env:
            - name: OCTAVO_LINK_SECRET
              valueFrom:
                secretKeyRef: {name: "octavo-link", key: "link-secret"}
          resources:
            requests:
              cpu: 100m
              memory: 256Mi
          volumeMounts:
            - {name: tls-link, mountPath: /tls/link}
      containers:
        - name: api
          image: "localhost/octavo-api:0.3.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
          args:
            - --dual-stack
            - --hold-timeout=600
            - --host=0.0.0.0
            - --link-ca-certs=/tls/link/ca.crt
            - --link-server-name=octavo-engine
            - --models-file=configmap:octavo-models/protocol-4.json
            - --port=8000
            - --shutdown-timeout=300
            - --status-address=0.0.0.0:9090
          env:
            - name: OCTAVO_TERMINATION_LOG
              value: /dev/termination-log
            - name: OCTAVO_LINK_SECRET
              valueFrom:
                secretKeyRef: {name: "octavo-link", key: "link-secret"}
          ports:
            - {name: http, containerPort: 8000}
            - {name: status, containerPort: 9090}
          startupProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 2
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          resources:
            requests:
              cpu: 100m
              memory: 256Mi
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: tls-link, mountPath: /tls/link, readOnly: true}
      volumes:
        - {name: tmp, emptyDir: {}}
        - name: tls-link
          emptyDir: {medium: Memory}
---
# Source: octavo/templates/scaler.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: octavo-scaler
  namespace: "octavo"
  labels:
    app.kubernetes.io/name: octavo
    app.kubernetes.io/instance: "octavo"
    app.kubernetes.io/component: scaler
    app.kubernetes.io/version: "0.3.0"
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: octavo
      app.kubernetes.io/instance: "octavo"
      app.kubernetes.io/component: scaler
  template:
    metadata:
      labels:
        app.kubernetes.io/component: scaler
        app.kubernetes.io/instance: octavo
        app.kubernetes.io/name: octavo
        octavo/protocol: "4"
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes: tmp
        prometheus.io/port: "9090"
        prometheus.io/scrape: "true"
    spec:
      serviceAccountName: octavo-scaler
      enableServiceLinks: false
      shareProcessNamespace: true
      securityContext:
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 10001
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: scaler
          image: "localhost/octavo-scaler:0.3.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
          args:
            - --dual-stack
            - --selector=app.kubernetes.io/name=octavo,app.kubernetes.io/instance=octavo
            - --status-address=0.0.0.0:9090
          env:
            - name: OCTAVO_TERMINATION_LOG
              value: /dev/termination-log
          ports:
            - {name: metrics, containerPort: 9090}
          startupProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 2
          resources:
            requests:
              cpu: 100m
              memory: 128Mi
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
---
# Source: octavo/templates/engine.yaml
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: octavo-engine
  namespace: "octavo"
  labels:
    app.kubernetes.io/name: octavo
    app.kubernetes.io/instance: "octavo"
    app.kubernetes.io/component: engine
    app.kubernetes.io/version: "0.3.0"
  annotations:
    octavo/model-name: "HuggingFaceTB/SmolLM2-135M-Instruct"
    octavo/has-count: "true"
spec:
  replicas: 1
  serviceName: octavo-engine
  podManagementPolicy: Parallel
  # Gateways must have found one restarted engine before the next one goes.
  minReadySeconds: 5
  selector:
    matchLabels:
      app.kubernetes.io/name: octavo
      app.kubernetes.io/instance: "octavo"
      app.kubernetes.io/component: engine
  template:
    metadata:
      labels:
        app.kubernetes.io/component: engine
        app.kubernetes.io/instance: octavo
        app.kubernetes.io/name: octavo
        octavo/protocol: "4"
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes: tmp
        prometheus.io/port: "9090"
        prometheus.io/scrape: "true"
        octavo/worker-checksum: "5d722ecc111c07c4"
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40
      enableServiceLinks: false
      shareProcessNamespace: true
      securityContext:
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 10001
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile:
          type: RuntimeDefault
      affinity:
        podAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - podAffinityTerm:
              labelSelector:
                matchLabels:
                  app.kubernetes.io/component: worker
                  app.kubernetes.io/instance: octavo
                  app.kubernetes.io/name: octavo
              matchLabelKeys:
              - apps.kubernetes.io/pod-index
              topologyKey: kubernetes.io/hostname
            weight: 100
          - podAffinityTerm:
              labelSelector:
                matchLabels:
                  app.kubernetes.io/component: worker
                  app.kubernetes.io/instance: octavo
                  app.kubernetes.io/name: octavo
              matchLabelKeys:
              - apps.kubernetes.io/pod-index
              topologyKey: topology.kubernetes.io/zone
            weight: 100
      initContainers:
        - name: link-certificate
          image: "localhost/octavo-engine:0.3.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
          command:
            - python
            - -c
            - |
              """Writes ca.crt, or an engine's tls.crt and tls.key, to a folder. Arguments: the folder, and for an engine its name.
              The authority's key is derived from the link secret, so all pods agree on it and no manifest holds it.
              The derivation may change only with the protocol, since old and new pods meet in any other upgrade.
              """
              import datetime
              import hashlib
              import os
              import sys
              from pathlib import Path
              from cryptography import x509
              from cryptography.hazmat.primitives import hashes
              from cryptography.hazmat.primitives.asymmetric import ec
              from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
              AUTHORITY = x509.Name.from_rfc4514_string("CN=octavo-link")
              # scrypt, since anyone who sees a certificate can test guesses of the secret against it.
              seed = hashlib.scrypt(os.environb[b"OCTAVO_LINK_SECRET"], salt=b"octavo link authority", n=1 << 14, r=8, p=1, dklen=31)
              authority_key = ec.derive_private_key(int.from_bytes(seed) + 1, ec.SECP256R1())
              def certificate(subject: x509.Name, key: ec.EllipticCurvePrivateKey, extension: x509.ExtensionType) -> bytes:
                  builder = x509.CertificateBuilder(
                      issuer_name=AUTHORITY,
                      subject_name=subject,
                      public_key=key.public_key(),
                      serial_number=x509.random_serial_number(),
                      not_valid_before=datetime.datetime(2000, 1, 1),
                      not_valid_after=datetime.datetime(9999, 12, 31, 23, 59, 59),  # RFC 5280's date for no expiry
                  )
                  signed = builder.add_extension(extension, critical=True).sign(authority_key, hashes.SHA256())
                  return signed.public_bytes(Encoding.PEM)
              folder = Path(sys.argv[1])
              if names := sys.argv[2:]:
                  key = ec.generate_private_key(ec.SECP256R1())
                  subject = x509.Name.from_rfc4514_string("CN=octavo-engine")
                  hosts = x509.SubjectAlternativeName(map(x509.DNSName, names))
                  (folder / "tls.crt").write_bytes(certificate(subject, key, hosts))
                  (folder / "tls.key").write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
              else:
                  is_authority = x509.BasicConstraints(ca=True, path_length=0)
                  (folder / "ca.crt").write_bytes(certificate(AUTHORITY, authority_key, is_authority))
          args: [/tls/link, octavo-engine]
          env:
            - name: OCTAVO_LINK_SECRET
              valueFrom:
                secretKeyRef: {name: "octavo-link", key: "link-secret"}
          resources:
            requests:
              cpu: 100m
              memory: 128Mi
          volumeMounts:
            - {name: tls-link, mountPath: /tls/link}
      containers:
        - name: engine
          image: "localhost/octavo-engine:0.3.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
          command:
            - sh
            - -c
            - exec octavo engine --worker-address=octavo-worker-$$((POD_INDEX * 1)).octavo-worker:8002 "$@"
            - sh
          args:
            - --dual-stack
            - --engine-address=0.0.0.0:8001
            - --engine-tls-address=0.0.0.0:8003
            - --link-certfile=/tls/link/tls.crt
            - --link-keyfile=/tls/link/tls.key
            - --served-model-name=HuggingFaceTB/SmolLM2-135M-Instruct
            - --status-address=0.0.0.0:9090
          env:
            - name: OCTAVO_TERMINATION_LOG
              value: /dev/termination-log
            - name: OCTAVO_LINK_SECRET
              valueFrom:
                secretKeyRef: {name: "octavo-link", key: "link-secret"}
            - name: POD_INDEX
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
          ports:
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 9090}
            - {name: grpc-tls, containerPort: 8003}
          startupProbe:
            grpc: {port: 8001, service: liveness}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            grpc: {port: 8001, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          readinessProbe:
            grpc: {port: 8001, service: readiness}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 2
          resources:
            requests:
              cpu: 100m
              memory: 128Mi
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: tls-link, mountPath: /tls/link, readOnly: true}
      volumes:
        - {name: tmp, emptyDir: {}}
        - name: tls-link
          emptyDir: {medium: Memory}
---
# Source: octavo/templates/worker.yaml
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: octavo-worker
  namespace: "octavo"
  labels:
    app.kubernetes.io/name: octavo
    app.kubernetes.io/instance: "octavo"
    app.kubernetes.io/component: worker
    app.kubernetes.io/version: "0.3.0"
  annotations:
    octavo/nodes-per-replica: "1"
spec:
  serviceName: octavo-worker
  podManagementPolicy: Parallel
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels:
      app.kubernetes.io/name: octavo
      app.kubernetes.io/instance: "octavo"
      app.kubernetes.io/component: worker
  template:
    metadata:
      labels:
        app.kubernetes.io/component: worker
        app.kubernetes.io/instance: octavo
        app.kubernetes.io/name: octavo
        octavo/protocol: "4"
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes: tmp,cache,shm
        prometheus.io/port: "9090"
        prometheus.io/scrape: "true"
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40
      enableServiceLinks: false
      shareProcessNamespace: true
      securityContext:
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 10001
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: worker
          image: "localhost/octavo-worker-cpu:0.3.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
          args:
            - --no-cpu-bfloat16
            - --device=cpu
            - --dual-stack
            - --max-model-len=2k
            - --model=HuggingFaceTB/SmolLM2-135M-Instruct
            - --nnodes=1
            - --status-address=0.0.0.0:9090
            - --tensor-parallel-size=1
            - --worker-address=0.0.0.0:8002
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - {name: XDG_CACHE_HOME, value: /cache}
            - {name: TRITON_CACHE_DIR, value: /cache/triton}
            - name: OCTAVO_TERMINATION_LOG
              value: /dev/termination-log
            - name: OCTAVO_LINK_SECRET
              valueFrom:
                secretKeyRef: {name: "octavo-link", key: "link-secret"}
            - name: POD_INDEX
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
          ports:
            - {name: steps, containerPort: 8002}
            - {name: metrics, containerPort: 9090}
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 1800
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 2
          resources:
            limits:
              cpu: "2"
              memory: 3Gi
            requests:
              cpu: 250m
              memory: 1Gi
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: "8Gi"}}
        - {name: tmp, emptyDir: {}}
