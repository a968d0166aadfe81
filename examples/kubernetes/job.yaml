# One copy of pyrun in each of four pods. It serves MPI programs too, with no sshd.
# Put your image, your command and a new secret from `pyorted secret` in first.
apiVersion: v1
kind: Secret
metadata:
  name: train
stringData:
  secret: "" # pyrun refuses to start until you fill this in.
---
# Gives the first pod the name train-0.train.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed # Sets JOB_COMPLETION_INDEX, which pyrun takes for the node rank.
  completions: 4
  parallelism: 4
  backoffLimit: 6 # Pods that may be replaced.
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 40 # More than --grace, so that ranks can save.
      containers:
        - name: train
          image: example.com/train:latest
          command:
            - pyrun
            - --nnodes=4
            - --nproc-per-node=8
            - --master-addr=train-0.train
            - --max-restarts=3
            - train.py
          env:
            - name: PYRUN_SECRET
              valueFrom:
                secretKeyRef:
                  name: train
                  key: secret
          resources:
            limits:
              nvidia.com/gpu: "8"
          volumeMounts:
            - name: shm
              mountPath: /dev/shm
      volumes:
        - name: shm # NCCL and MPI need more than a container's 64 MB.
          emptyDir:
            medium: Memory
