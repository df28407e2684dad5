"""Azurite and the GCS emulator as processes on loopback, and what the latter leaves out."""

import base64
import json
import os
import re
import subprocess
import sys
import threading
import uuid
from pathlib import Path
from urllib.parse import unquote, urlsplit

from .helpers import accepts, free_port, until
from .relay import Relay

ACCOUNT, ACCOUNT_KEY = "test", base64.b64encode(b"testsecret").decode()


class _Process:
    def _start(self, command, env=None):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(map(str, command), env=os.environ | (env or {}), **quiet)
        until(lambda: accepts(self.port), seconds=60)

    def stop(self):
        self._process.kill()
        self._process.wait()


class Azurite(_Process):
    def __init__(self, program, *flags):
        self.port = free_port()
        command = [program, "--blobHost", "127.0.0.1", "--blobPort", self.port, "--silent", *flags]
        command += ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"]
        self._start(command, {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{ACCOUNT_KEY}"})


def connection_string(url, key=ACCOUNT_KEY):
    return f"AccountName={ACCOUNT};AccountKey={key};BlobEndpoint={url}/{ACCOUNT};"


class Container:
    """Names are given relative to `uri`, as for a bucket."""

    def __init__(self, url, **options):
        from azure.storage.blob import ContainerClient

        self.name = f"test-{uuid.uuid4().hex[:12]}"
        self.uri = f"az://{self.name}/models"
        self.client = ContainerClient.from_connection_string(
            connection_string(url), self.name, **options
        )
        self.client.create_container()

    def put(self, files, **options):
        for name, data in files.items():
            self.client.upload_blob(f"models/{name}", data, overwrite=True, **options)

    def delete(self, *names):
        for name in names:
            self.client.delete_blob(f"models/{name}")


class GcsEmulator(_Process):
    def __init__(self):
        from google.auth.credentials import AnonymousCredentials
        from google.cloud import storage

        self.port = free_port()
        program = Path(sys.executable).with_name("gcp-storage-emulator")
        self._start([program, "start", "--host", "127.0.0.1", "--port", self.port, "--in-memory"])
        options = {"api_endpoint": f"http://127.0.0.1:{self.port}"}
        self.client = storage.Client("test", AnonymousCredentials(), client_options=options)


class GcsBucket:
    def __init__(self, emulator):
        self.name = f"test-{uuid.uuid4().hex[:12]}"
        self.uri, self._bucket = (
            f"gs://{self.name}/models",
            emulator.client.create_bucket(self.name),
        )

    def put(self, files, encoding=None):
        for name, data in files.items():
            blob = self._bucket.blob(f"models/{name}")
            blob.content_encoding = encoding
            blob.upload_from_string(data, checksum=None)

    def delete(self, *names):
        for name in names:
            self._bucket.blob(f"models/{name}").delete()


class StrictGcs(Relay):
    """A stand-in for what GCS does and the emulator does not: preconditions and paging."""

    page_size = 1000
    has_customer_key = False  # Then a listing has no hashes, and only `objects.get` tells them.

    def __init__(self, emulator):
        super().__init__(emulator.port)
        self._client, self._writing = emulator.client, threading.Lock()

    def answer(self, request, forward):
        if request.method in ("GET", "HEAD"):
            return super().answer(request, forward)
        if "ifGenerationMatch" not in request.query:
            return forward(request)
        bucket = urlsplit(request.target).path.partition("/b/")[2].partition("/")[0]
        name = json.loads(re.search(rb"\{.*\}", request.body)[0])["name"]
        with self._writing:
            blob = self._client.bucket(bucket).get_blob(name)
            if str(blob.generation if blob else 0) != request.query["ifGenerationMatch"]:
                return 412, {"Content-Length": 0}, b""
            return forward(request)

    def amend(self, request, status, headers, body):
        path, query = urlsplit(request.target).path, request.query
        if status < 300 and "ifGenerationMatch" in query:
            bucket, _, name = path.partition("/b/")[2].partition("/o/")
            blob = self._client.bucket(bucket).get_blob(unquote(name))
            if not blob or str(blob.generation) != query["ifGenerationMatch"]:
                return 412, {"Content-Length": 0}, b""
        if status == 200 and path.endswith("/o"):
            body = json.dumps(self._page(json.loads(body), query.get("pageToken", ""))).encode()
            headers["Content-Length"] = len(body)
        return status, headers, body

    def _page(self, listing, after):
        names = sorted([*listing["prefixes"], *(item["name"] for item in listing["items"])])
        rest = [name for name in names if name > after]
        shown = rest[: self.page_size]
        for item in listing["items"] if self.has_customer_key else ():
            del item["crc32c"], item["md5Hash"]
        page = {
            "prefixes": [name for name in listing["prefixes"] if name in shown],
            "items": [item for item in listing["items"] if item["name"] in shown],
            "nextPageToken": shown[-1] if rest != shown else None,
        }
        return {field: value for field, value in page.items() if value}
