# Triton runs the models, and the gateway has it load, evict and refresh them.
server:
  image: nvcr.io/nvidia/tritonserver:24.10-py3
  command:
    - tritonserver
    - --model-repository=/served
    - --model-control-mode=explicit
    - --http-address=127.0.0.1 # Callers come through the gateway, with its token.
    - --allow-grpc=false
    - --allow-metrics=false
  startupProbe:
    # An HTTP probe comes from outside, so it cannot reach loopback.
    exec: {command: [bash, -c, "</dev/tcp/127.0.0.1/8000"]}
    periodSeconds: 1
    failureThreshold: 300
  resources:
    requests: {cpu: "2", memory: 8Gi}
    limits: {memory: 8Gi}

predictor:
  env:
    MODELSHELF_RUNTIME: triton=127.0.0.1:8000,folder=/served
    MODELSHELF_MEMORY_BUDGET: 4GiB # of the models' files, in the server's memory
  resources:
    requests: {cpu: 500m, memory: 1Gi}
    limits: {memory: 1Gi}
