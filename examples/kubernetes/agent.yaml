# The agent. Two would contradict each other, so the old one stops before a new one starts.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: wakeq-agent
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: wakeq-agent}
  template:
    metadata:
      labels: {app: wakeq-agent}
    spec:
      serviceAccountName: wakeq-agent
      containers:
        - name: agent
          image: my-worker:1 # The workers' image: the agent imports worker.py for its queues.
          command: [tini, "--", wakeq, agent, "worker:app", --kubernetes, worker, --max, "20"]
          envFrom:
            - secretRef: {name: wakeq}
          resources:
            requests: {cpu: 10m, memory: 128Mi}
