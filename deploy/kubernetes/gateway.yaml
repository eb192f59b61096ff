# Gateways share nothing but Redis, so any number can run.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
spec:
  replicas: 2
  selector:
    matchLabels: {app: farspan, component: gateway}
  template:
    metadata:
      labels: {app: farspan, component: gateway}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9400"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # their variables could pass for flags
      terminationGracePeriodSeconds: 45  # more than --shutdown-timeout
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gateway
          image: farspan
          args:
            - gateway
            - --host=0.0.0.0  # on an IPv6 cluster, "--host=::"
            - --port=8000
            - --grpc-port=50051
            - --metrics-port=9400  # it takes no key, so the Service leaves it out
            - --preprocessor-address=preprocessor:50053
            - --parser-address=parser:50054
          envFrom:
            - configMapRef: {name: farspan}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9400}
          readinessProbe:
            httpGet: {port: 8000, path: /health}  # with TLS, add `scheme: HTTPS`
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            tcpSocket: {port: 8000}  # its health is that of the other services, which a restart would not mend
            initialDelaySeconds: 10
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}  # until new requests have stopped coming
          resources:
            requests: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secrets, mountPath: /run/farspan, readOnly: true}
      volumes:
        - name: secrets
          secret:
            secretName: farspan
            defaultMode: 0440
            items:
              - {key: service-secret, path: service-secret}
              - {key: redis-url, path: redis-url}
              - {key: api-key, path: api-key}
---
apiVersion: v1
kind: Service
metadata:
  name: gateway
spec:
  selector: {app: farspan, component: gateway}
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 50051}
