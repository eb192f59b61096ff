# One worker over two machines of 8 GPUs each. List it in kustomization.yaml in place of worker.yaml.
# See docs/parallelism.md. It needs Kubernetes 1.28 or later, for the pod's index.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: multi-node-worker
spec:
  replicas: 2  # as many as --nnodes; for a second worker, copy this file under another name
  serviceName: multi-node-worker
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: farspan, component: multi-node-worker}
  template:
    metadata:
      labels: {app: farspan, component: multi-node-worker}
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
        # No probes: only the first pod serves, and it registers in Redis when it is ready. When any rank is lost,
        # every container exits, and they meet again as they are restarted.
        - name: worker
          image: farspan
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=8
            - --node-rank=$(POD_INDEX)
            - --master-addr=multi-node-worker-0.multi-node-worker
            - --master-port=29500
            - --module
            - farspan
          args:
            - worker
            - --device=cuda
            - --listen=0.0.0.0:50052
            - --advertise-address=$(POD_IP):50052
            - --tensor-parallel-size=16
            - --enable-expert-parallel
            - --shutdown-timeout=25  # torchrun kills its ranks 30 s after SIGTERM
          envFrom:
            - configMapRef: {name: farspan}
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: farspan, key: hf-token, optional: true}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: POD_INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
          ports:
            - {name: grpc, containerPort: 50052}
            - {name: rendezvous, containerPort: 29500}
          resources:
            requests: {cpu: "32", memory: 128Gi}
            limits: {nvidia.com/gpu: 8}  # as many as --nproc-per-node; add your cluster's RDMA devices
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
        name: cache  # each machine downloads the whole model
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Ti}
---
apiVersion: v1
kind: Service
metadata:
  name: multi-node-worker
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # the pods must find each other before they are ready
  selector: {app: farspan, component: multi-node-worker}
  ports:
    - {name: grpc, port: 50052}
    - {name: rendezvous, port: 29500}
