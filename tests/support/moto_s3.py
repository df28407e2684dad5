"""moto's S3 alone. Its own server spends a third of each request on finding the service."""

import logging
import sys

import flask
import msgspec
from moto.core import DEFAULT_ACCOUNT_ID
from moto.moto_server.werkzeug_app import MotoRequestHandler, create_backend_app
from moto.s3.models import s3_backends
from werkzeug.serving import make_server

app = create_backend_app("s3")


@app.post("/-/put-many/<bucket>")
def put_many(bucket):
    """A thousand uploads, one by one, would take ten seconds."""
    for key, data in msgspec.msgpack.decode(flask.request.get_data()).items():
        s3_backends[DEFAULT_ACCOUNT_ID]["aws"].put_object(bucket, key, data)
    return ""


if __name__ == "__main__":
    logging.disable(logging.INFO)
    port = int(sys.argv[1])
    make_server("127.0.0.1", port, app, True, request_handler=MotoRequestHandler).serve_forever()
