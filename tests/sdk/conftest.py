from functools import partial

import pytest

from modelshelf import Predictor
from modelshelf._arguments import make_config
from modelshelf._models.config import Timing
from modelshelf._sidecar.transport import Heartbeat, Transport
from support.helpers import reader


@pytest.fixture
def timed(serve):
    """Makes predictors with other waits than the usual ones, so that no test sits those out.

    It names `serve`, so that the predictors close while their sidecars still run.
    """
    made = []

    def make(sidecar, timing=None, heartbeat=(), loader=reader, **options):
        timing = Timing(**{"recheck": 0.01, **(timing or {})})
        config = make_config(loader=loader, timing=timing, **options)
        connect = partial(Transport, sidecar.url, None, Heartbeat(*heartbeat))
        made.append(Predictor._from_config(config, connect))
        return made[-1]

    yield make
    for predictor in made:
        predictor.close()
