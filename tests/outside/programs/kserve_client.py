"""KServe's own client, on 20 models over both protocols. It prints all that each one answered."""

import asyncio
import json
import os
import sys

import numpy
from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig

URL = f"http://127.0.0.1:{os.environ['PORT']}"


async def ask(client, name, protocol):
    if protocol == "v1":
        return (await client.infer(URL, {"instances": [0]}, name))["predictions"][0]
    tensor = InferInput("x", [1], "INT64")
    tensor.set_data_from_numpy(numpy.zeros(1, numpy.int64), binary_data=protocol == "v2 binary")
    answer = await client.infer(URL, InferRequest(name, [tensor]), name)
    return int(answer.outputs[0].as_numpy()[0])


async def call(protocol, answers, stop):
    client = InferenceRESTClient(RESTConfig(protocol=protocol[:2], retries=0))
    is_last_round = False
    while not is_last_round:
        is_last_round = stop.done()
        for number in range(20):
            for name in (f"m{number}", "m0"):
                answers.setdefault(name, set()).add(await ask(client, name, protocol))


async def main():
    answers, stop = {}, asyncio.create_task(asyncio.to_thread(sys.stdin.read))
    await asyncio.gather(*(call(protocol, answers, stop) for protocol in ("v1", "v2", "v2 binary")))
    print(json.dumps({name: sorted(numbers) for name, numbers in answers.items()}))


asyncio.run(main())
