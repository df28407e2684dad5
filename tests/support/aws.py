"""What AWS does and neither moto nor MinIO does. Each is a `fault` for a relay, or an STS."""

from datetime import UTC, datetime, timedelta
from urllib.parse import unquote

from .relay import Answer


def refusal(status, code, **fields):
    inside = "".join(f"<{name}>{text}</{name}>" for name, text in fields.items())
    return Answer(status, body=f"<Error><Code>{code}</Code>{inside}</Error>".encode())


def signed_with(request):
    """All that a request says of its signature, whether in its headers or in its query."""
    return unquote(f"{request.target} {request.headers}").lower()


def requester_pays(request):
    has_agreed = request.headers.get("x-amz-request-payer") == "requester"
    is_signed = ";x-amz-request-payer" in signed_with(request)
    return None if has_agreed and is_signed else refusal(403, "AccessDenied")


def express(request):
    """A directory bucket takes only a session's token, and lists only whole folders."""
    if request.target.endswith("?session"):
        session = f"<CreateSessionResult>{_credentials('SESSION')}</CreateSessionResult>"
        return Answer(200, body=session.encode())
    if not all(part in signed_with(request) for part in ("x-amz-s3session-token", "/s3express/")):
        return refusal(403, "AccessDenied")
    if not request.query.get("prefix", "/").endswith("/"):
        return refusal(400, "InvalidRequest")
    return None


def act_as_sts(site):
    """Each session under a role has keys of its own."""

    def answer(_):
        step, keys = "AssumeRoleWithWebIdentity", _credentials(f"ROLE{len(site.requests)}")
        body = f"<{step}Response><{step}Result>{keys}</{step}Result></{step}Response>"
        return 200, {}, body.encode()

    site.answer = answer


def _credentials(key):
    return (
        f"<Credentials><AccessKeyId>{key}</AccessKeyId><SecretAccessKey>s</SecretAccessKey>"
        f"<Expiration>{(datetime.now(UTC) + timedelta(hours=1)).isoformat()}</Expiration>"
        "<SessionToken>token</SessionToken></Credentials>"
    )
