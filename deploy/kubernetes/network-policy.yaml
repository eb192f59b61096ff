# Only Farspan's own pods may reach any but the gateway.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: inner-services
spec:
  podSelector:
    matchLabels: {app: farspan}
    matchExpressions:
      - {key: component, operator: NotIn, values: [gateway]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: farspan}
