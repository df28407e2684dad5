"""Presigned reads. boto signs one, and the others follow its pattern, at a fraction of the cost."""

import hashlib
import hmac
from collections.abc import Callable, Mapping
from urllib.parse import parse_qsl, quote, urlsplit

SAMPLE_KEY = "sample"

_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


class Pattern:
    def __init__(
        self, presign: Callable[[str], str], secret: str | None, headers: Mapping[str, str] = {}
    ) -> None:
        """`presign` is boto's, from a key to a URL. `headers` are those that it signs."""
        self._presign = presign
        sample = urlsplit(presign(SAMPLE_KEY))
        self._host = sample.netloc.rpartition("@")[2].removesuffix(_DEFAULT_PORTS[sample.scheme])
        self.origin = f"{sample.scheme}://{self._host}"
        signed = dict(sorted({"host": self._host, **headers}.items()))
        lines = "".join(f"{name}:{value}\n" for name, value in signed.items())
        self._headers = f"{lines}\n{';'.join(signed)}"
        self._folder = sample.path.removesuffix(SAMPLE_KEY)
        self._unsigned = sample.query.partition("&X-Amz-Signature=")[0]
        self._sorted_query = "&".join(sorted(self._unsigned.split("&")))
        fields = dict(parse_qsl(sample.query))
        scope = fields.get("X-Amz-Credential", "").split("/")[-4:]
        self._heading = f"AWS4-HMAC-SHA256\n{fields.get('X-Amz-Date')}\n{'/'.join(scope)}\n"
        self._key = f"AWS4{secret}".encode()
        for part in scope:
            self._key = hmac.digest(self._key, part.encode(), "sha256")
        # Directory buckets and multi-region access points are signed in ways of their own.
        self.fits = self._signed(SAMPLE_KEY) == f"{sample.path}?{sample.query}".removesuffix("?")

    def target(self, key: str) -> str:
        """The path and query that read the key."""
        if self.fits:
            return self._signed(key)
        return urlsplit(self._presign(key))._replace(scheme="", netloc="").geturl()

    def _signed(self, key: str) -> str:
        path = self._folder + quote(key, safe="/~")
        if not self._unsigned:
            return path
        request = f"GET\n{path}\n{self._sorted_query}\n{self._headers}\nUNSIGNED-PAYLOAD"
        text = self._heading + hashlib.sha256(request.encode()).hexdigest()
        signature = hmac.new(self._key, text.encode(), "sha256").hexdigest()
        return f"{path}?{self._unsigned}&X-Amz-Signature={signature}"
