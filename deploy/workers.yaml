# One job on two workers. See docs/sharding.md.
# It expects the image of deploy/Dockerfile, and a volume claim `slotgraph-work` that all the pods can write, with
# the log in logs/. Workers trust whoever can reach them, so the policy lets only them reach each other.
apiVersion: batch/v1
kind: Job
metadata:
  name: slotgraph-train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # When one worker dies, all stop. Their new pods resume from the last checkpoint.
  backoffLimit: 12
  template:
    metadata:
      labels: {app: slotgraph-train}
    spec:
      subdomain: slotgraph-train
      restartPolicy: Never
      terminationGracePeriodSeconds: 120
      securityContext: {runAsNonRoot: true, fsGroup: 10000}
      containers:
        - name: worker
          image: slotgraph
          imagePullPolicy: IfNotPresent
          workingDir: /work
          command: [slotgraph, train, --train, logs, --out, run]
          env:
            - {name: SLOTGRAPH_WORKERS, value: "2"}
            - {name: SLOTGRAPH_COORDINATOR, value: "slotgraph-train-0.slotgraph-train:7000"}
            - name: SLOTGRAPH_WORKER
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
          resources:
            requests: {cpu: "4", memory: 8Gi}
          securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false}
          volumeMounts:
            - {name: work, mountPath: /work}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: work
          persistentVolumeClaim: {claimName: slotgraph-work}
        - name: scratch
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: slotgraph-train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: slotgraph-train}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: slotgraph-train
spec:
  podSelector:
    matchLabels: {app: slotgraph-train}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: slotgraph-train}
