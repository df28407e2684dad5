# A Deployment as you have it already, with one more label. It runs examples/service.py.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: scoring
  labels: {modelshelf: sidecar}
spec:
  selector:
    matchLabels: {app: scoring}
  template:
    metadata:
      labels: {app: scoring}
    spec:
      containers:
        - name: service
          image: registry.example.com/scoring
          command: [uvicorn, "service:app", --host, 0.0.0.0]
          readinessProbe:
            tcpSocket: {port: 8000}
          securityContext:
            runAsUser: 1000
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
