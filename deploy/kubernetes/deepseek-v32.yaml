# DeepSeek-V3.2 on H800s: 16 for prefill and 16 for decode. docs/deploy.md says what to change.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: deepseek-v32-prefill
spec:
  replicas: 1
  startupPolicy: LeaderCreated  # Node 0 is not ready until the others have joined it.
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    workerTemplate:  # The leader runs it too, as node 0.
      spec:
        hostNetwork: true
        dnsPolicy: ClusterFirstWithHostNet
        terminationGracePeriodSeconds: 600
        containers:
          - name: shoal
            image: shoal:0.1.0
            args:
              - serve
              - --model-path=/models/DeepSeek-V3.2
              - --tool-call-parser=deepseekv32
              - --reasoning-parser=deepseek-v3
              - --disaggregation-mode=prefill
              - --tp-size=16
              - --kv-cache-dtype=fp8_e4m3
              - --context-length=128000
              - --max-running-requests=5120
              - --mem-fraction-static=0.8
              - --chunked-prefill-size=1024
              - --schedule-conservativeness=3.333
              - --cuda-graph-max-bs=128
              - --nnodes=$(LWS_GROUP_SIZE)
              - --node-rank=$(LWS_WORKER_INDEX)
              - --dist-init-addr=$(LWS_LEADER_ADDRESS):7000
              - --host=0.0.0.0
              - --port=30000
              - --api-key=$(API_KEY)
              - --admin-api-key=$(ADMIN_API_KEY)
              - --enable-metrics
            env:
              - name: API_KEY
                valueFrom: {secretKeyRef: {name: shoal, key: api-key}}
              - name: ADMIN_API_KEY
                valueFrom: {secretKeyRef: {name: shoal, key: admin-api-key}}
              - name: SHOAL_DIST_SECRET
                valueFrom: {secretKeyRef: {name: shoal, key: dist-secret}}
            ports:
              - {name: http, containerPort: 30000}
            startupProbe:  # An hour to read the weights. A stuck server exits by itself.
              httpGet: {path: /health, port: http}
              periodSeconds: 5
              failureThreshold: 720
            readinessProbe:
              httpGet: {path: /health, port: http}
              periodSeconds: 5
            resources:
              limits: {nvidia.com/gpu: 8, rdma/ib: 1}
            securityContext:
              capabilities: {add: [IPC_LOCK]}
            volumeMounts:
              - {name: models, mountPath: /models, readOnly: true}
              - {name: shared-memory, mountPath: /dev/shm}
        volumes:
          - name: models
            persistentVolumeClaim: {claimName: models, readOnly: true}
          - name: shared-memory
            emptyDir: {medium: Memory}
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: deepseek-v32-decode
spec:
  replicas: 1
  startupPolicy: LeaderCreated  # Node 0 is not ready until the others have joined it.
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    workerTemplate:  # The leader runs it too, as node 0.
      spec:
        hostNetwork: true
        dnsPolicy: ClusterFirstWithHostNet
        terminationGracePeriodSeconds: 600
        containers:
          - name: shoal
            image: shoal:0.1.0
            args:
              - serve
              - --model-path=/models/DeepSeek-V3.2
              - --tool-call-parser=deepseekv32
              - --reasoning-parser=deepseek-v3
              - --disaggregation-mode=decode
              - --tp-size=16
              - --kv-cache-dtype=fp8_e4m3
              - --context-length=128000
              - --max-running-requests=5120
              - --mem-fraction-static=0.8
              - --chunked-prefill-size=1024
              - --schedule-conservativeness=3.333
              - --cuda-graph-max-bs=128
              - --nnodes=$(LWS_GROUP_SIZE)
              - --node-rank=$(LWS_WORKER_INDEX)
              - --dist-init-addr=$(LWS_LEADER_ADDRESS):7000
              - --host=0.0.0.0
              - --port=30000
              - --api-key=$(API_KEY)
              - --admin-api-key=$(ADMIN_API_KEY)
              - --enable-metrics
            env:
              - name: API_KEY
                valueFrom: {secretKeyRef: {name: shoal, key: api-key}}
              - name: ADMIN_API_KEY
                valueFrom: {secretKeyRef: {name: shoal, key: admin-api-key}}
              - name: SHOAL_DIST_SECRET
                valueFrom: {secretKeyRef: {name: shoal, key: dist-secret}}
            ports:
              - {name: http, containerPort: 30000}
            startupProbe:  # An hour to read the weights. A stuck server exits by itself.
              httpGet: {path: /health, port: http}
              periodSeconds: 5
              failureThreshold: 720
            readinessProbe:
              httpGet: {path: /health, port: http}
              periodSeconds: 5
            resources:
              limits: {nvidia.com/gpu: 8, rdma/ib: 1}
            securityContext:
              capabilities: {add: [IPC_LOCK]}
            volumeMounts:
              - {name: models, mountPath: /models, readOnly: true}
              - {name: shared-memory, mountPath: /dev/shm}
        volumes:
          - name: models
            persistentVolumeClaim: {claimName: models, readOnly: true}
          - name: shared-memory
            emptyDir: {medium: Memory}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: deepseek-v32-router
spec:
  replicas: 2
  selector:
    matchLabels: {app: deepseek-v32-router}
  template:
    metadata:
      labels: {app: deepseek-v32-router}
    spec:
      terminationGracePeriodSeconds: 600
      containers:
        - name: router
          image: shoal:0.1.0
          args:
            - router
            - --prefill=http://deepseek-v32-prefill-0.deepseek-v32-prefill:30000
            - --decode=http://deepseek-v32-decode-0.deepseek-v32-decode:30000
            - --host=0.0.0.0
            - --port=30000
            - --api-key=$(API_KEY)
            - --admin-api-key=$(ADMIN_API_KEY)
            - --shutdown-grace-period-secs=590
          env:
            - name: API_KEY
              valueFrom: {secretKeyRef: {name: shoal, key: api-key}}
            - name: ADMIN_API_KEY
              valueFrom: {secretKeyRef: {name: shoal, key: admin-api-key}}
          ports:
            - {name: http, containerPort: 30000}
          livenessProbe:
            httpGet: {path: /liveness, port: http}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
          resources:
            requests: {cpu: 4, memory: 4Gi}
          securityContext: {runAsUser: 65534, readOnlyRootFilesystem: true}
---
apiVersion: v1
kind: Service
metadata:
  name: deepseek-v32
spec:
  selector: {app: deepseek-v32-router}
  ports:
    - {name: http, port: 80, targetPort: http}
