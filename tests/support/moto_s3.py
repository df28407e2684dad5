"""moto's S3 alone. Its own server spends a third of each request on finding the service."""

import gc
import io
import logging
import sys

import flask
import msgspec
from moto.core import DEFAULT_ACCOUNT_ID
from moto.moto_server.werkzeug_app import MotoRequestHandler, create_backend_app
from moto.s3.models import FakeKey, s3_backends
from werkzeug.serving import make_server

app = create_backend_app("s3")


def keep(key, data):
    """moto would copy a whole file for each range, and hash it in whichever threads ask first."""
    data = data.encode() if isinstance(data, str) else data
    key._value_buffer, key.contentsize = io.BytesIO(data), len(data)
    key._etag = key.etag.strip('"')


FakeKey.value = property(lambda key: key._value_buffer.getvalue(), keep)


@app.post("/-/put-many/<bucket>")
def put_many(bucket):
    """A thousand uploads, one by one, would take ten seconds."""
    for key, data in msgspec.msgpack.decode(flask.request.get_data()).items():
        s3_backends[DEFAULT_ACCOUNT_ID]["aws"].put_object(bucket, key, data)
    return ""


if __name__ == "__main__":
    logging.disable(logging.INFO)
    gc.freeze()
    gc.set_threshold(20_000)
    port = int(sys.argv[1])
    make_server("127.0.0.1", port, app, True, request_handler=MotoRequestHandler).serve_forever()
