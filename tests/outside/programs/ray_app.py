"""Two multiplexed replicas on a local Ray. It prints what they answered."""

import json
import os
import sys
import time

import ray
from ray import serve

from modelshelf import ModelNotFound, Predictor
from modelshelf.servers import RayServeReplica

MODELS, CACHE, SCRATCH = sys.argv[1:]


@serve.deployment(num_replicas=2, ray_actor_options={"num_cpus": 0})
class Models(RayServeReplica):
    def __init__(self):
        def load(path):
            return lambda _, word=(path / "w").read_text(): word  # noqa: B008

        super().__init__(Predictor(models=MODELS, cache_dir=CACHE, loader=load))

    async def __call__(self, input):
        return await self.predict(input), os.getpid()


def ask(name):
    return handle.options(multiplexed_model_id=name).remote(None).result()


def tell(answer):
    print("ANSWER", json.dumps(answer), flush=True)
    sys.stdin.readline()


ray.init(include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=SCRATCH, num_cpus=2)
serve.start(proxy_location="Disabled")
handle = serve.run(Models.bind(), route_prefix=None)
names = [f"m{number}" for number in range(12)]
list(map(ask, names))
time.sleep(3)  # Ray's routers hear of a replica's models a moment later.
tell({name: [ask(name) for _ in range(5)] for name in names})
try:
    ask("none")
except ModelNotFound:
    while (word := ask("m0")[0]) == "0":
        pass
    tell(word)
serve.shutdown()
ray.shutdown()
