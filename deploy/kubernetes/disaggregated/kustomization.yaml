# A prefill pool, for which the workers become the decode pool. List it under `components` in ../kustomization.yaml,
# before tls: see docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - prefill-worker.yaml
patches:
  - target: {kind: StatefulSet, name: worker|multi-node-worker}
    patch: |-
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --role=decode}
