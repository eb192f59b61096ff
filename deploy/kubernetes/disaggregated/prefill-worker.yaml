# The prefill pool. Its workers need the weights and data types of the decode pool's, but may have another layout.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: prefill-worker
spec:
  replicas: 1
  serviceName: prefill-worker
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: farspan, component: prefill-worker}
  template:
    metadata:
      labels: {app: farspan, component: prefill-worker}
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
        - name: worker
          image: farspan
          args:
            - worker
            - --role=prefill
            - --device=cuda  # so that a pod which cannot use its GPU fails, and does not serve on the CPU
            - --listen=0.0.0.0:50052
            - --advertise-address=$(POD_IP):50052
          envFrom:
            - configMapRef: {name: farspan}
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: farspan, key: hf-token, optional: true}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: grpc, containerPort: 50052}
          startupProbe:
            grpc: {port: 50052}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 1440  # two hours to download and load the model
          readinessProbe:
            grpc: {port: 50052}
            timeoutSeconds: 5
          livenessProbe:
            grpc: {port: 50052}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: 1}  # as many as --tensor-parallel-size; add RDMA devices to both pools
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secrets, mountPath: /run/farspan, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: secrets
          secret:
            secretName: farspan
            defaultMode: 0440
            items:
              - {key: service-secret, path: service-secret}
              - {key: redis-url, path: redis-url}
        - {name: shm, emptyDir: {medium: Memory}}
  volumeClaimTemplates:
    - metadata:
        name: cache  # the model and the compiled kernels
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: prefill-worker
spec:
  clusterIP: None
  selector: {app: farspan, component: prefill-worker}
  ports:
    - {name: grpc, port: 50052}
