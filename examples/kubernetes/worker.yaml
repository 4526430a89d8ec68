# The workers. There is no `replicas`, so applying this again does not undo the agent's work.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  selector:
    matchLabels: {app: worker}
  template:
    metadata:
      labels: {app: worker}
    spec:
      automountServiceAccountToken: false
      # Longer than the listener's shutdown_timeout (25 s), which should outlast your handlers.
      terminationGracePeriodSeconds: 40
      containers:
        - name: worker
          image: my-worker:1 # Your image, with worker.py, tini, wakeq and its kubernetes extra.
          # tini is an init: it clears away the processes that handlers leave behind.
          command: [tini, "--", wakeq, run, "worker:app"]
          envFrom:
            - secretRef: {name: wakeq} # WAKEQ_STORAGE and WAKEQ_BUS
          resources:
            requests: {cpu: 500m, memory: 256Mi}
