"""Trains a small model for each of a few customers, and uploads them for service.py."""

import io
import json
from contextlib import suppress

import boto3
import joblib
import numpy
from sklearn.linear_model import LinearRegression

s3 = boto3.client("s3")
with suppress(s3.exceptions.BucketAlreadyOwnedByYou):
    s3.create_bucket(Bucket="demo")
for factor, customer in enumerate(["acme", "bolt", "coda"], 1):
    rows = numpy.random.default_rng(0).normal(size=(50, 4))
    joblib.dump(LinearRegression().fit(rows, factor * rows.sum(axis=1)), model := io.BytesIO())
    scaling = json.dumps({"mean": [0] * 4, "deviation": [1] * 4})
    for name, body in ("scaling.json", scaling), ("model.joblib", model.getvalue()):
        s3.put_object(Bucket="demo", Key=f"models/{customer}/1/{name}", Body=body)
