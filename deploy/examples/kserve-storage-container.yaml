# The first container that claims a prefix wins, so take s3:// out of KServe's `default`.
apiVersion: serving.kserve.io/v1alpha1
kind: ClusterStorageContainer
metadata:
  name: modelshelf
spec:
  container:
    name: storage-initializer
    image: modelshelf:0.1.0
    # KServe adds the source and the destination as arguments.
    command: [sh, -c, 'exec modelshelf pull "$0" --to "$1"']
    resources:
      requests: {cpu: 250m, memory: 256Mi}
      limits: {memory: 1Gi}
    securityContext:
      runAsNonRoot: true
      readOnlyRootFilesystem: true
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
      seccompProfile: {type: RuntimeDefault}
  supportedUriFormats:
    - prefix: s3://
