# All that the agent may do: read and change the number of replicas of one Deployment.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: wakeq-agent
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: wakeq-agent
rules:
  - apiGroups: [apps]
    resources: [deployments/scale]
    resourceNames: [worker]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: wakeq-agent
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: wakeq-agent
subjects:
  - kind: ServiceAccount
    name: wakeq-agent
