# TensorFlow Serving runs the models, and the gateway has it load, evict and refresh them.
# The gateway's image needs --build-arg EXTRAS=tensorflow-serving.
# The server listens on every address, so keep others from port 8500 with a NetworkPolicy.
server:
  image: tensorflow/serving:2.19.0
  command:
    - bash
    - -c
    - >-
      echo 'model_config_list {}' > /tmp/empty.config &&
      exec tensorflow_model_server --port=8500 --model_config_file=/tmp/empty.config
      --num_load_threads=4 --max_num_load_retries=0
  startupProbe:
    tcpSocket: {port: 8500}
    periodSeconds: 1
    failureThreshold: 120
  resources:
    requests: {cpu: "2", memory: 8Gi}
    limits: {memory: 8Gi}

predictor:
  env:
    MODELSHELF_RUNTIME: tensorflow-serving=127.0.0.1:8500,folder=/served
    MODELSHELF_MEMORY_BUDGET: 4GiB # of the models' files, in the server's memory
  resources:
    requests: {cpu: 500m, memory: 2Gi}
    limits: {memory: 2Gi}
