# Each gateway keeps to one parser, and moves its streams to another if that one stops.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: parser
spec:
  replicas: 2
  selector:
    matchLabels: {app: farspan, component: parser}
  template:
    metadata:
      labels: {app: farspan, component: parser}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # their variables could pass for flags
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: parser
          image: farspan
          args:
            - parser
            - --listen=0.0.0.0:50054
          envFrom:
            - configMapRef: {name: farspan}
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: farspan, key: hf-token, optional: true}
          ports:
            - {name: grpc, containerPort: 50054}
          startupProbe:
            grpc: {port: 50054}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120
          readinessProbe:
            grpc: {port: 50054}
            timeoutSeconds: 5
          livenessProbe:
            grpc: {port: 50054}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "1", memory: 512Mi}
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
  name: parser
spec:
  selector: {app: farspan, component: parser}
  ports:
    - {name: grpc, port: 50054}
