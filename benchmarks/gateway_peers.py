"""The gateway's peers, each with its access log off: `gateway_peers.py ray|kserve PORT MODELS`."""

import os
import signal
import sys
from pathlib import Path

ROOM = 20


def load(path):
    """The gateway too takes it, for the model that does nothing."""
    if not (path / "model.pt").exists():
        return lambda instances: instances
    import torch

    module = torch.jit.load(path / "model.pt")
    return torch.no_grad()(lambda instances: module(torch.tensor(instances)).tolist())


def ray_serve(port, models):
    import ray
    from ray import serve

    @serve.deployment(max_ongoing_requests=100, logging_config={"enable_access_log": False})
    class Multiplexed:
        @serve.multiplexed(max_num_models_per_replica=ROOM)
        async def model(self, name):
            return load(models / name)

        async def __call__(self, request):
            model = await self.model(serve.get_multiplexed_model_id())
            return {"predictions": model((await request.json())["instances"])}

    ray.init(include_dashboard=False, _node_ip_address="127.0.0.1")
    serve.start(http_options={"port": port}, logging_config={"enable_access_log": False})
    serve.run(Multiplexed.bind())
    signal.pause()


def kserve_server(port, models):
    import logging

    import kserve

    class Nothing(kserve.Model):
        async def predict(self, payload, headers):
            return {"predictions": payload["instances"]}

    (model := Nothing("nothing")).ready = True
    server = kserve.ModelServer(port, enable_grpc=False, enable_latency_logging=False)
    logging.disable(logging.INFO)
    server.start([model])


if __name__ == "__main__":
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    peer, port, models = sys.argv[1:]
    del sys.argv[1:]  # KServe reads them too.
    {"ray": ray_serve, "kserve": kserve_server}[peer](int(port), Path(models))
