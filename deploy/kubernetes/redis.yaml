# It holds only hints, so nothing is saved: workers fill it again when it comes back empty.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: redis
spec:
  replicas: 1
  strategy: {type: Recreate}  # two at once would each know half of the workers
  selector:
    matchLabels: {app: farspan, component: redis}
  template:
    metadata:
      labels: {app: farspan, component: redis}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:7.4-alpine
          args: [redis-server, /run/farspan/redis.conf, --port, "6379", --save, ""]
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: 6379}
          livenessProbe:
            tcpSocket: {port: 6379}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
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
              - {key: redis.conf, path: redis.conf}
---
apiVersion: v1
kind: Service
metadata:
  name: redis
spec:
  selector: {app: farspan, component: redis}
  ports:
    - {name: redis, port: 6379}
