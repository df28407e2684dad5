apiVersion: v2
name: modelshelf
description: Every model of a bucket, served from pods that hold only some.
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0" # for native sidecars, and for `sleep` before a stop
