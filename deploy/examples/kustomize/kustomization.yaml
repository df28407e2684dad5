resources: [deployment.yaml]
components: [../../kustomize]

configMapGenerator:
  - name: modelshelf
    literals:
      - MODELSHELF_MODELS=s3://demo/models
      - MODELSHELF_PRELOAD=acme

images:
  - {name: modelshelf, newName: registry.example.com/modelshelf}
