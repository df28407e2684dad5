"""`modelshelf serve` with short waits, for tests of what happens after one.

Give `wrapper=QUICK` to the fixture `serve`.
"""

import sys
from functools import partial

QUICK = (sys.executable, "-P", __file__)

if __name__ == "__main__":
    from modelshelf.cli import main
    from modelshelf_sidecar import app
    from modelshelf_sidecar.service.timing import Timing
    from modelshelf_sidecar.shared.backoff import Backoff
    from modelshelf_sidecar.sources.retry import Retries

    timing = Timing(
        requests=Retries(first_pause=0.002, stall_seconds=1.5),
        failed_verification=Backoff(first=0.05),
        tidy_seconds=0.02,
    )
    app.serve = partial(app.serve, timing=timing)
    del sys.argv[0]
    main()
