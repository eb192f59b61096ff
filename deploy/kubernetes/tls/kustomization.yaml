# Mutual TLS between the services. List it under `components` in ../kustomization.yaml: see docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: farspan
    behavior: merge
    literals:
      - FARSPAN_SERVICE_SSL_CERTFILE=/run/farspan-tls/tls.crt
      - FARSPAN_SERVICE_SSL_KEYFILE=/run/farspan-tls/tls.key
      - FARSPAN_SERVICE_SSL_CA_CERTS=/run/farspan-tls/ca.crt
      - FARSPAN_SERVICE_SSL_SERVER_NAME=farspan  # workers are reached at their pods' addresses
patches:
  - target: {kind: Deployment|StatefulSet, name: gateway|preprocessor|parser|worker|multi-node-worker|prefill-worker}
    patch: |-
      - op: add
        path: /spec/template/spec/volumes/-
        value: {name: tls, secret: {secretName: farspan-tls, defaultMode: 0440}}
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: {name: tls, mountPath: /run/farspan-tls, readOnly: true}
  # Kubernetes's gRPC probes have no client certificate.
  - target: {kind: StatefulSet, name: worker|prefill-worker}
    patch: |-
      - {op: remove, path: /spec/template/spec/containers/0/startupProbe/grpc}
      - op: add
        path: /spec/template/spec/containers/0/startupProbe/exec
        value: {command: [farspan, health, --service-ssl, "127.0.0.1:50052"]}
      - {op: remove, path: /spec/template/spec/containers/0/readinessProbe/grpc}
      - op: add
        path: /spec/template/spec/containers/0/readinessProbe/exec
        value: {command: [farspan, health, --service-ssl, "127.0.0.1:50052"]}
      - {op: remove, path: /spec/template/spec/containers/0/livenessProbe/grpc}
      - op: add
        path: /spec/template/spec/containers/0/livenessProbe/exec
        value: {command: [farspan, health, --service-ssl, "127.0.0.1:50052"]}
  - target: {kind: Deployment, name: preprocessor}
    patch: |-
      - {op: remove, path: /spec/template/spec/containers/0/startupProbe/grpc}
      - op: add
        path: /spec/template/spec/containers/0/startupProbe/exec
        value: {command: [farspan, health, --service-ssl, "127.0.0.1:50053"]}
      - {op: remove, path: /spec/template/spec/containers/0/readinessProbe/grpc}
      - op: add
        path: /spec/template/spec/containers/0/readinessProbe/exec
        value: {command: [farspan, health, --service-ssl, "127.0.0.1:50053"]}
      - {op: remove, path: /spec/template/spec/containers/0/livenessProbe/grpc}
      - op: add
        path: /spec/template/spec/containers/0/livenessProbe/exec
        value: {command: [farspan, health, --service-ssl, "127.0.0.1:50053"]}
  - target: {kind: Deployment, name: parser}
    patch: |-
      - {op: remove, path: /spec/template/spec/containers/0/startupProbe/grpc}
      - op: add
        path: /spec/template/spec/containers/0/startupProbe/exec
        value: {command: [farspan, health, --service-ssl, "127.0.0.1:50054"]}
      - {op: remove, path: /spec/template/spec/containers/0/readinessProbe/grpc}
      - op: add
        path: /spec/template/spec/containers/0/readinessProbe/exec
        value: {command: [farspan, health, --service-ssl, "127.0.0.1:50054"]}
      - {op: remove, path: /spec/template/spec/containers/0/livenessProbe/grpc}
      - op: add
        path: /spec/template/spec/containers/0/livenessProbe/exec
        value: {command: [farspan, health, --service-ssl, "127.0.0.1:50054"]}
