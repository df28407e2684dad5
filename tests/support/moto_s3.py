"""moto's S3 alone. Its own server spends a third of each request on finding the service."""

import logging
import sys

from moto.moto_server.werkzeug_app import MotoRequestHandler, create_backend_app
from werkzeug.serving import make_server

if __name__ == "__main__":
    logging.disable(logging.INFO)
    port, app = int(sys.argv[1]), create_backend_app("s3")
    make_server("127.0.0.1", port, app, True, request_handler=MotoRequestHandler).serve_forever()
