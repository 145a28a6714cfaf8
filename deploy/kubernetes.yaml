# It expects the image of deploy/Dockerfile, a volume claim `slotgraph-run` that holds a run's folder,
# and a secret: kubectl create secret generic slotgraph --from-literal=token=...
apiVersion: apps/v1
kind: Deployment
metadata:
  name: slotgraph
spec:
  replicas: 2
  selector:
    matchLabels: {app: slotgraph}
  template:
    metadata:
      labels: {app: slotgraph}
    spec:
      terminationGracePeriodSeconds: 40
      securityContext: {runAsNonRoot: true}
      containers:
        - name: server
          image: slotgraph
          imagePullPolicy: IfNotPresent
          args: ["--watch", "--workers", "2"]
          ports:
            - {name: http, containerPort: 8000}
          env:
            - name: SLOTGRAPH_TOKEN
              valueFrom:
                secretKeyRef: {name: slotgraph, key: token}
          resources:
            requests: {cpu: "2", memory: 2Gi}
          securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false}
          # It takes no connection until the model is compiled.
          startupProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            timeoutSeconds: 10
          lifecycle:
            # New requests go on coming until the service has heard that the pod is ending.
            preStop:
              exec: {command: ["sleep", "5"]}
          volumeMounts:
            - {name: run, mountPath: /run-folder, readOnly: true}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: run
          persistentVolumeClaim: {claimName: slotgraph-run, readOnly: true}
        # It holds the private copy that is served, and during a swap that of the next model too.
        - name: scratch
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: slotgraph
spec:
  selector: {app: slotgraph}
  ports:
    - {name: http, port: 80, targetPort: http}
