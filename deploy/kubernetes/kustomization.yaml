# kubectl apply -k deploy/kubernetes, once the secret exists: see docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: farspan
resources:
  - gateway.yaml
  - preprocessor.yaml
  - parser.yaml
  - worker.yaml
  - redis.yaml
  - network-policy.yaml
# components:
#   - disaggregated  # a pool of prefill workers
#   - tls  # mutual TLS between the services
images:
  - name: farspan
    newName: registry.example.com/farspan  # where you pushed the image
    newTag: 0.1.0
# Every service gets these. Any flag can go here as its FARSPAN_* variable.
configMapGenerator:
  - name: farspan
    literals:
      - FARSPAN_MODEL=ibm-granite/granite-3.1-1b-a400m-instruct
      # - FARSPAN_REVISION=COMMIT  # keeps pods that start at different times on the same files
      - FARSPAN_SERVICE_SECRET_FILE=/run/farspan/service-secret
      - FARSPAN_REDIS_URL_FILE=/run/farspan/redis-url
      - FARSPAN_API_KEY_FILE=/run/farspan/api-key
