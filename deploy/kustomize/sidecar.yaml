apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      initContainers:
        - name: modelshelf
          image: modelshelf:0.1.0
          restartPolicy: Always # So it starts before your containers, and stops after them.
          args: [serve, --ops-listen, "0.0.0.0:9077"]
          env:
            # Change it together with the request and the sizeLimit below, and keep it under them.
            - {name: MODELSHELF_DISK_BUDGET, value: 18GiB}
          envFrom:
            - configMapRef: {name: modelshelf}
            - secretRef: {name: modelshelf, optional: true}
          ports:
            - {name: modelshelf-ops, containerPort: 9077}
          startupProbe:
            # Your containers start only when the preloads are here.
            httpGet: {path: /readyz, port: modelshelf-ops}
            periodSeconds: 1
            failureThreshold: 1800
          livenessProbe:
            httpGet: {path: /healthz, port: modelshelf-ops}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: 250m, memory: 256Mi, ephemeral-storage: 20Gi}
            limits: {memory: 1Gi}
          securityContext:
            runAsUser: 65532
            runAsGroup: 65532
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: modelshelf-cache, mountPath: /var/cache/modelshelf}
      volumes:
        - name: modelshelf-cache
          emptyDir: {sizeLimit: 20Gi}
