# Each gateway keeps to one preprocessor, and moves to another if that one stops.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: preprocessor
spec:
  replicas: 2
  selector:
    matchLabels: {app: farspan, component: preprocessor}
  template:
    metadata:
      labels: {app: farspan, component: preprocessor}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # their variables could pass for flags
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: preprocessor
          image: farspan
          args:
            - preprocessor
            - --listen=0.0.0.0:50053
          envFrom:
            - configMapRef: {name: farspan}
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: farspan, key: hf-token, optional: true}
          ports:
            - {name: grpc, containerPort: 50053}
          startupProbe:
            grpc: {port: 50053}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120
          readinessProbe:
            grpc: {port: 50053}
            timeoutSeconds: 5
          livenessProbe:
            grpc: {port: 50053}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "1", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secrets, mountPath: /run/farspan, readOnly: true}
            - {name: cache, mountPath: /cache}
      volumes:
        - name: secrets
          secret:
            secretName: farspan
            defaultMode: 0440
            items:
              - {key: service-secret, path: service-secret}
        - {name: cache, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: preprocessor
spec:
  selector: {app: farspan, component: preprocessor}
  ports:
    - {name: grpc, port: 50053}
