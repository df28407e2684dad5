"""Short names for things, safe to use as file names."""

import hashlib
import json

ID_LENGTH = 32


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:ID_LENGTH]
