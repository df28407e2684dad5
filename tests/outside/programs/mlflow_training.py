"""Logs a classifier that always gives one label, registers it, and makes it the champion."""

import sys

import mlflow
from sklearn.dummy import DummyClassifier

name, label = sys.argv[1:]
with mlflow.start_run():
    logged = mlflow.sklearn.log_model(
        DummyClassifier().fit([[0]], [label]),
        name="model",
        registered_model_name=name,
        pip_requirements=[],
    )
mlflow.MlflowClient().set_registered_model_alias(name, "champion", logged.registered_model_version)
