# Only a source for the replacements. It is not in the output.
apiVersion: modelshelf/v1
kind: CacheMount
metadata:
  name: modelshelf
  annotations: {config.kubernetes.io/local-config: "true"}
mountPath: /var/cache/modelshelf
readOnly: true
