# Adds the sidecar to each Deployment with the label `modelshelf: sidecar`.
# Its settings are the variables in your ConfigMap `modelshelf`: see ../examples/kustomize.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

patches:
  - path: sidecar.yaml
    target: {kind: Deployment, labelSelector: modelshelf=sidecar}

# Mounts the cache in the first container, whatever its name is and whether or not it has mounts.
resources: [mount.yaml]
replacements:
  - source: {kind: CacheMount, fieldPath: mountPath}
    targets:
      - select: {kind: Deployment, labelSelector: modelshelf=sidecar}
        fieldPaths: ["spec.template.spec.containers.0.volumeMounts.[name=modelshelf-cache].mountPath"]
        options: {create: true}
  - source: {kind: CacheMount, fieldPath: readOnly}
    targets:
      - select: {kind: Deployment, labelSelector: modelshelf=sidecar}
        fieldPaths: ["spec.template.spec.containers.0.volumeMounts.[name=modelshelf-cache].readOnly"]
        options: {create: true}
