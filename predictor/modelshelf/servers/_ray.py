"""A predictor in each replica of a Ray Serve deployment."""

from collections.abc import Mapping
from typing import Any

from ray import serve

from modelshelf_sidecar.contract.errors import BadRequest
from modelshelf_sidecar.contract.names import Version

from ..predictor import Predictor


class RayServeReplica:
    """A base for a deployment. Ray sends a model's requests to a replica that has had it.

    `max_models` is how many names a replica tells Ray of. What it loads is up to the predictor.
    """

    def __init__(self, predictor: Predictor, *, max_models: int = 100) -> None:
        async def claim(name: str) -> None:
            """It loads nothing: Ray would do so under one lock, and never refresh the model."""

        self.predictor = predictor
        self._claim = serve.multiplexed(max_num_models_per_replica=max_models)(claim)

    async def predict(
        self,
        input: Any,
        version: Version = "latest",
        timeout: float | None = None,
        *,
        method: str | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> Any:
        """Calls the model that the request names."""
        if not (name := serve.get_multiplexed_model_id()):
            raise BadRequest(
                "the request names no model: send the header serve_multiplexed_model_id, "
                "or use handle.options(multiplexed_model_id=...)"
            )
        await self._claim(name)
        return await self.predictor.apredict(
            name, input, version, timeout, method=method, parameters=parameters
        )
