"""S3 servers as processes on loopback: MinIO, which checks signatures, and moto, which does not."""

import http.client
import os
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import boto3
import botocore.exceptions
import msgspec
from botocore.config import Config

from .helpers import accepts, free_port, until

KEY, SECRET = "testkey", "testsecret"
_MANY = 50  # So many files go to moto in one request, and have an ETag but no other checksum.


def isolate_environment():
    """Nothing may meet the settings or credentials of whoever runs it."""
    theirs = "AWS_", "AZURE_", "GOOGLE_", "HF_TOKEN", "MLFLOW_", "MODELSHELF_"
    theirs += "HUGGING_FACE_HUB_TOKEN", "S3_", "awsAnonymousCredential"
    for name in [name for name in os.environ if name.startswith(theirs)]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID=KEY,
        AWS_SECRET_ACCESS_KEY=SECRET,
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ENDPOINT_URL="http://127.0.0.1:9",  # so that a slip never reaches AWS
        STORAGE_EMULATOR_HOST="http://127.0.0.1:9",
        NO_GCE_CHECK="true",
        MLFLOW_DISABLE_TELEMETRY="true",
        AZURE_TOKEN_CREDENTIALS="EnvironmentCredential",  # and so no managed identity
        HF_TOKEN_PATH=os.devnull,
        HF_HUB_DISABLE_TELEMETRY="1",
        NO_PROXY="127.0.0.1,localhost",
    )


class S3Server:
    def __init__(self, folder, minio=None, ca_bundle=None):
        self.folder, self.minio, self._ca_bundle = folder, minio, ca_bundle
        self.port = free_port()
        self.url = f"{'https' if ca_bundle else 'http'}://127.0.0.1:{self.port}"

    def start(self, secret=SECRET):
        if self.minio:
            command = [self.minio, "server", self.folder / "data", "--quiet"]
            command += ["--address", f"127.0.0.1:{self.port}", "--certs-dir", self.folder / "certs"]
        else:
            command = [sys.executable, "-P", Path(__file__).with_name("moto_s3.py"), str(self.port)]
        settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": secret}
        settings |= dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
        settings["MINIO_KMS_SECRET_KEY"] = f"test:{'A' * 43}="
        settings |= {"MOTO_PORT": str(self.port), "MOTO_DISABLE_GLOBAL_CORS": "true"}
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(command, env=os.environ | settings, **quiet)
        self.client = self.connect("s3", secret)
        until(lambda: accepts(self.port) and self._answers(), seconds=60)
        return self

    def stop(self):
        self._process.kill()
        self._process.wait()

    def connect(self, service, secret=SECRET):
        return boto3.Session(KEY, secret, region_name="us-east-1").client(
            service,
            endpoint_url=self.url,
            verify=self._ca_bundle,
            config=Config(
                retries={"total_max_attempts": 1},
                s3=None if self.minio else {"payload_signing_enabled": False},  # moto checks none.
            ),
        )

    def bucket(self, name=None):
        return Bucket(self, name or f"test-{uuid.uuid4().hex[:12]}")

    def _answers(self):
        try:
            return self.client.list_buckets()
        except (botocore.exceptions.ClientError, botocore.exceptions.BotoCoreError):
            return False


class Bucket:
    """Keys are given relative to `uri`, a prefix in a bucket of the test's own."""

    def __init__(self, server, name):
        self._server, self.name = server, name
        self.uri = f"s3://{self.name}/models"
        with suppress(server.client.exceptions.BucketAlreadyOwnedByYou):
            server.client.create_bucket(Bucket=self.name)

    def put(self, files, **options):
        def put_one(key):
            self._server.client.put_object(
                Bucket=self.name, Key=f"models/{key}", Body=files[key], **options
            )

        if len(files) >= _MANY and not options and not self._server.minio:
            self._put_many(files)
        else:
            with ThreadPoolExecutor(4) as threads:
                list(threads.map(put_one, files))

    def _put_many(self, files):
        body = msgspec.msgpack.encode({f"models/{key}": data for key, data in files.items()})
        with closing(http.client.HTTPConnection("127.0.0.1", self._server.port)) as connection:
            connection.request("POST", f"/-/put-many/{self.name}", body)
            assert connection.getresponse().status == 200

    def put_in_parts(self, key, parts, **options):
        client, place = self._server.client, {"Bucket": self.name, "Key": f"models/{key}"}
        place["UploadId"] = client.create_multipart_upload(**place, **options)["UploadId"]
        checksum = {k: v for k, v in options.items() if k == "ChecksumAlgorithm"}
        done = []
        for number, part in enumerate(parts, 1):
            answer = client.upload_part(**place, PartNumber=number, Body=part, **checksum)
            kept = ("ETag", *(f"Checksum{name}" for name in checksum.values()))
            done.append({"PartNumber": number} | {k: answer[k] for k in kept if k in answer})
        client.complete_multipart_upload(**place, MultipartUpload={"Parts": done})

    def signed_url(self, key, endpoint):
        client = boto3.Session(KEY, SECRET, region_name="us-east-1").client(
            "s3", endpoint_url=endpoint, config=Config(signature_version="s3v4")
        )
        return client.generate_presigned_url(
            "get_object", {"Bucket": self.name, "Key": f"models/{key}"}
        )

    def delete(self, *keys):
        for key in keys:
            self._server.client.delete_object(Bucket=self.name, Key=f"models/{key}")
