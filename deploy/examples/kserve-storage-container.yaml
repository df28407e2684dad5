# KServe's `default` container claims all of s3:// too, and either may be picked. So a service asks
# for this one with `storageContainerName: modelshelf` in its predictor.
apiVersion: serving.kserve.io/v1alpha1
kind: ClusterStorageContainer
metadata:
  name: modelshelf
spec:
  container:
    name: storage-initializer
    image: modelshelf:0.1.0
    # KServe adds pairs of a source and a destination as arguments, and mounts its CA bundle.
    command:
      - sh
      - -ec
      - |
        if [ -n "$CA_BUNDLE_CONFIGMAP_NAME" ] && [ -z "$AWS_CA_BUNDLE" ]; then
          export AWS_CA_BUNDLE="$CA_BUNDLE_VOLUME_MOUNT_POINT/cabundle.crt"
        fi
        while [ $# -gt 2 ]; do
          modelshelf pull "$1" --to "$2"
          shift 2
        done
        exec modelshelf pull "$1" --to "$2"
      - storage-initializer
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
    # Name your own place. All of s3:// would reach services that expect every version to be copied.
    - prefix: s3://bucket/models/
  workloadType: initContainer
  supportsMultiModelDownload: true
