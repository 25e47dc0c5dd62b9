# A cluster for the Dask operator. Push the two images to your registry and name them below. Then:
#   kubectl create secret generic cosegment-store --from-env-file=bucket.env    # AWS_ACCESS_KEY_ID=...
#   kubectl apply -f deploy/kubernetes.yaml
#   kubectl port-forward service/cosegment-scheduler 8786 8787
#   cosegment submit PHOTOS --scheduler tcp://127.0.0.1:8786 --store s3://BUCKET/store.zarr
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: cosegment
spec:
  scheduler:
    spec:
      containers:
        - name: scheduler
          image: cosegment:cpu
          args: [dask, scheduler]
          ports:
            - { name: tcp-comm, containerPort: 8786, protocol: TCP }
            - { name: http-dashboard, containerPort: 8787, protocol: TCP }
          readinessProbe:
            httpGet: { port: http-dashboard, path: /health }
          resources:
            requests: { cpu: "1", memory: 2Gi }
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: cosegment
        dask.org/component: scheduler
      ports:
        - { name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP }
        - { name: http-dashboard, port: 8787, targetPort: http-dashboard, protocol: TCP }
  worker:
    replicas: 4
    spec:
      containers:
        - name: worker
          image: cosegment:cpu
          # Without --memory-limit, Dask divides the pod's memory by all the node's cores.
          args: [dask, worker, --nthreads=1, --memory-limit=4GiB, "--name=$(DASK_WORKER_NAME)"]
          envFrom:
            - secretRef: { name: cosegment-store }
          resources:
            requests: { cpu: "1", memory: 2Gi }
            limits: { memory: 4Gi }
---
# The GPU pool starts empty: kubectl scale daskworkergroup cosegment-gpu --replicas 1
apiVersion: kubernetes.dask.org/v1
kind: DaskWorkerGroup
metadata:
  name: cosegment-gpu
spec:
  cluster: cosegment
  worker:
    replicas: 0
    spec:
      containers:
        - name: worker
          image: cosegment:gpu
          args: [dask, worker, --nthreads=4, --memory-limit=16GiB, "--name=$(DASK_WORKER_NAME)", --resources=GPU=1]
          envFrom:
            - secretRef: { name: cosegment-store }
          resources:
            requests: { cpu: "4", memory: 8Gi }
            limits: { memory: 16Gi, nvidia.com/gpu: "1" }
---
# A connection to a scheduler can run code on its workers. Allow only this cluster's pods and the operator.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: cosegment
spec:
  podSelector:
    matchLabels:
      dask.org/cluster-name: cosegment
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              dask.org/cluster-name: cosegment
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: dask-operator
          podSelector:
            matchLabels:
              app.kubernetes.io/name: dask-kubernetes-operator
