# Each night, trains on from the last run and promotes the new model. See docs/live.md.
# It expects the image of deploy/Dockerfile, and a volume claim `slotgraph-work` that holds logs/DATE/day.csv and
# logs/DATE/evening.csv. The server watches the volume's `live` folder.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: slotgraph-daily
spec:
  schedule: "30 0 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      # A pod that is tried again resumes its run. If the gate refuses, the job fails and the live model stays.
      backoffLimit: 2
      template:
        spec:
          restartPolicy: Never
          securityContext: {runAsNonRoot: true, fsGroup: 10000}
          containers:
            - name: train
              image: slotgraph
              imagePullPolicy: IfNotPresent
              workingDir: /work
              command:
                - sh
                - -ec
                - |
                  day=`date -u -d '1 day ago' +%F` before=`date -u -d '2 days ago' +%F`
                  set -- --train "logs/$day/day.csv"
                  if [ -d "runs/$before/model" ]; then
                    set -- --train "logs/$before/evening.csv" "$@" --init-from "runs/$before"
                  fi
                  slotgraph train "$@" --time time --label-delay 15m --out "runs/$day"
                  slotgraph promote "runs/$day" --to live --on "logs/$day/evening.csv"
              resources:
                requests: {cpu: "2", memory: 4Gi}
              securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false}
              volumeMounts:
                - {name: work, mountPath: /work}
                - {name: scratch, mountPath: /tmp}
          volumes:
            - name: work
              persistentVolumeClaim: {claimName: slotgraph-work}
            # A log is sorted here.
            - name: scratch
              emptyDir: {}
