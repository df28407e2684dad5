"""Open Inference over gRPC. It needs the extra `grpc`."""
